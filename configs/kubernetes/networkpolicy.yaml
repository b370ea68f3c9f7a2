# A second fence, which also covers the ports that PyTorch opens for itself. The pod may connect to nothing.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: seatgate
  namespace: seatgate
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: seatgate}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 8034}]
    - ports: [{port: 9400}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring} # where Prometheus runs
