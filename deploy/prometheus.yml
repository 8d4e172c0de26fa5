global:
  scrape_interval: 15s

scrape_configs:
  # Each replica directly, since the proxy would reach a different one each time.
  - job_name: dropserve
    dns_sd_configs:
      - { names: [replicas], type: A, port: 3000, refresh_interval: 10s }
    authorization:
      credentials_file: api-key
