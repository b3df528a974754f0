global:
  scrape_interval: 5s

scrape_configs:
  - job_name: headrace
    static_configs:
      - targets: [headrace:8080]
