global:
  scrape_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: dsv-coordinator
    scheme: https
    tls_config: {ca_file: /run/secrets/tls.crt}
    authorization: {credentials_file: /run/secrets/viewer-token}
    static_configs:
      - targets: ["coordinator:7471"]
  - job_name: dsv-worker
    static_configs:
      - targets: ["worker:7472"]
