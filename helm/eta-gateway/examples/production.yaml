# Two or more replicas of everything, with weights from a pre-filled volume: 8 to 16 GPUs.
# Needs the Prometheus Operator, Grafana's sidecar, KEDA and an ingress controller.
image:
  registry: registry.example.com/team
  pullSecrets: [registry-login]

modelCache:
  existingClaim: eta-models
  offline: true

gateway:
  replicas: 3
  autoscaling: { enabled: true }

worker:
  vllm:
    tensorParallelSize: 2
  <<: &gpu-pool
    replicas: 2
    autoscaling: { enabled: true }
    tolerations:
      - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }

clip: *gpu-pool
reward: *gpu-pool

store:
  image: registry.example.com/team/valkey:9.1.0

ingress:
  enabled: true
  className: nginx
  host: vlm.example.com
  tlsSecret: vlm-tls
  # Whatever the controller: allow large bodies and slow answers, and do not buffer streams.
  annotations:
    nginx.ingress.kubernetes.io/proxy-body-size: 50m
    nginx.ingress.kubernetes.io/proxy-read-timeout: "600"
    nginx.ingress.kubernetes.io/proxy-buffering: "off"

networkPolicy:
  metricsFrom:
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: monitoring }
      podSelector:
        matchLabels: { app.kubernetes.io/name: prometheus }

monitoring:
  serviceMonitor: true
  alerts: true
  dashboards: true
  labels: { release: kube-prometheus-stack }
  prometheusUrl: http://prometheus-operated.monitoring:9090

tracing:
  endpoint: http://otel-collector.monitoring:4318
