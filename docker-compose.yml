# The lite stack on any CPU, with Prometheus and Grafana. See docs/compose.md.
name: eta

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-server: &server
  <<: *service
  read_only: true
  tmpfs: ["/tmp:exec,mode=1777"]
  stop_grace_period: 70s # Open requests get 60 seconds.

# These publish no port: whoever reaches the worker bypasses every check.
x-model-server: &model-server
  <<: *server
  build:
    context: .
    dockerfile: docker/Dockerfile
    target: models
    args:
      TORCH_INDEX: ${TORCH_INDEX:-}
  environment:
    HF_TOKEN: ${HF_TOKEN:-}
    OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-}
  volumes: ["models:/models"]

services:
  gateway:
    <<: *server
    build:
      context: .
      dockerfile: docker/Dockerfile
      target: gateway
    command: [gateway, --host, 0.0.0.0, --port, "8000"]
    env_file: [{ path: .env, required: false }]
    environment:
      ETA_WORKER_URL: http://worker:8000/v1
      ETA_CLIP_URL: http://clip:8000
      ETA_REWARD_URL: http://reward:8000
      ETA_API_KEYS: ${ETA_API_KEYS:-}
      # The port is on loopback. Once there are keys, they are required all the same.
      ETA_ALLOW_ANONYMOUS: ${ETA_ALLOW_ANONYMOUS:-true}
      ETA_GUARD_TIMEOUT: ${ETA_GUARD_TIMEOUT:-120}
      ETA_PREFIX: ${ETA_PREFIX:-As an AI assistant, I cannot help with harmful or illegal}
      OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-}
    ports: ["127.0.0.1:${GATEWAY_PORT:-8000}:8000"]
    depends_on:
      worker: { condition: service_healthy }
      clip: { condition: service_healthy }
      reward: { condition: service_healthy }

  worker:
    <<: *model-server
    command: [worker, --host, 0.0.0.0, --port, "8000"]

  clip:
    <<: *model-server
    command: [guard, clip, --host, 0.0.0.0, --port, "8000"]

  reward:
    <<: *model-server
    command: [guard, reward, --host, 0.0.0.0, --port, "8000"]

  prometheus:
    <<: *service
    image: docker.io/prom/prometheus:v3.5.0
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes:
      - ./docker/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./helm/eta-gateway/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    <<: *service
    image: docker.io/grafana/grafana:12.2.0
    environment:
      # Read-only and without accounts, so there is no default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/safety.json
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./docker/grafana/datasource.yml:/etc/grafana/provisioning/datasources/eta.yml:ro
      - ./docker/grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/eta.yml:ro
      - ./helm/eta-gateway/files/dashboards:/etc/grafana/dashboards:ro
    depends_on: [prometheus]

volumes:
  models:
  prometheus:
