# For a Prometheus on the gateway's own box. Relative paths start at this file's folder.
# Make the key with: (umask 077; seatgate keys add prometheus --scope monitor > seatgate.token)
# and give that file to the user that Prometheus runs as.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

# The alerts and the dashboard select by these job names.
scrape_configs:
  - job_name: seatgate
    # scheme: https  # with FRONT_TLS_CERT
    authorization:
      credentials_file: seatgate.token
    static_configs:
      - targets: ["127.0.0.1:8034"]

  # This port also serves inference without a key: never open it just to scrape it from another box.
  - job_name: seatgate-vllm
    static_configs:
      - targets: ["127.0.0.1:18199"]
