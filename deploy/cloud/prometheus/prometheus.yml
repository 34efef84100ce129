# For compose.yaml, whose DNS lists every replica under the service's name.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  - job_name: splitwire
    dns_sd_configs:
      - {names: [server], type: A, port: 9464, refresh_interval: 10s}
  - job_name: splitwire-proxy
    static_configs:
      - targets: ["proxy:8404"]
