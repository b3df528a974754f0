# Headrace with Prometheus and Grafana, on this machine's loopback. See docs/serving.md.
name: headrace

services:
  headrace:
    build:
      context: ../..
      args: [BASE, PIP_EXTRA_INDEX_URL]
    environment: [HEADRACE_MODEL, HF_TOKEN]
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:8001:8001
      - 127.0.0.1:8080:8080
    volumes: [models:/data]
    tmpfs: [/tmp]
    shm_size: 1gb
    # Longer than --drain-seconds.
    stop_grace_period: 35s
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      # Anyone who reaches it can look; signing in is off.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/headrace.json
    ports: [127.0.0.1:3000:3000]
    volumes:
      - ./grafana/source.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/headrace.yaml:ro
      - ./grafana/dashboard.json:/etc/dashboards/headrace.json:ro
    restart: unless-stopped

volumes:
  models:
  metrics:
