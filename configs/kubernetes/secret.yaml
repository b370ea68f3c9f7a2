# Empty, so that no default key exists and applying it again keeps yours. Pods wait until it holds:
#   keys.json      the file that `seatgate keys` writes
#   monitor-token  the token of a key in that file with the monitor scope, for Prometheus
# docs/kubernetes.md has the commands.
apiVersion: v1
kind: Secret
metadata:
  name: seatgate-keys
  namespace: seatgate
type: Opaque
