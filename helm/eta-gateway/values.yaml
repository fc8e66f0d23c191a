# The paper's models, on three GPUs of 24 GB or more. examples/ has other layouts.

image:
  # Where `make push` put eta-gateway and eta-models. Empty: they are already on the nodes.
  registry: ""
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

auth:
  # A Secret that you create. Its entry holds ETA_API_KEYS: keys, separated by commas.
  # Changing it needs no restart.
  existingSecret: eta-api-keys
  key: keys
  # Ask for no key. Only where something in front of the gateway checks callers.
  allowAnonymous: false

# A Secret with a Hugging Face token, for gated models and higher rate limits.
hubToken:
  existingSecret: ""
  key: token

# A pod's grace period. The first tenth is for traffic to move away, the last for the process
# to exit, and in between open requests finish.
shutdownSeconds: 100
# How long a model may take to download and load before its container is restarted.
startupSeconds: 3600

# Without an existing claim, each model server gets one of `cacheSize`, deleted on uninstall.
modelCache:
  # False: an emptyDir, so every new pod downloads its model.
  persistent: true
  storageClass: ""
  # More than one replica needs ReadWriteMany.
  accessMode: ReadWriteOnce
  # One claim for all model servers, mounted at /models. The hub's cache is /models/hub.
  existingClaim: ""
  # The existing claim already holds the weights: mount it read-only, and never call the hub.
  offline: false

# gateway, worker, clip and reward also take nodeSelector, tolerations, affinity,
# runtimeClassName, priorityClassName, podAnnotations, podLabels, and as a pod has them: env,
# extraVolumes and extraVolumeMounts.
gateway:
  # ETA_ variables, such as `ETA_RULE: or`. See docs/settings.md.
  settings: {}
  # A policy for each key name, such as `batch: {on_flag: error}`. See docs/teams.md.
  # Changing them restarts nothing.
  policies: {}
  replicas: 2
  # With KEDA, from `replicas` to `maxReplicas`. The target is requests in flight per pod.
  autoscaling: { enabled: false, maxReplicas: 8, target: 200 }
  resources:
    requests: { cpu: 500m, memory: 512Mi }
    limits: { memory: 2Gi }

worker:
  # An existing worker, ending in /v1. The chart then runs none.
  url: ""
  # A Secret with that worker's key.
  apiKey:
    existingSecret: ""
    key: key
  # vllm, or embedded for a trial.
  engine: vllm
  # A hub name, or a folder under /models.
  model: llava-hf/llava-1.5-7b-hf
  vllm:
    image: docker.io/vllm/vllm-openai:v0.32.0
    # Also the number of GPUs for each replica.
    tensorParallelSize: 1
    gpuMemoryUtilization: 0.9
    # LLaVA-1.5 reads 4,096 tokens, and an image takes 576 of them.
    maxModelLen: 4096
    maxImages: 4
    shmSize: 4Gi
  extraArgs: []
  # The resource that stands for a GPU, or for a slice of one. Empty: run on the CPU.
  gpu: nvidia.com/gpu
  cacheSize: 30Gi
  replicas: 1
  # The target is sequences waiting or running per pod. A search adds one for each candidate.
  autoscaling: { enabled: false, maxReplicas: 4, target: 16 }
  resources:
    requests: { cpu: "4", memory: 24Gi }

clip:
  # An existing guard, such as another release's. The chart then runs none.
  url: ""
  model: ViT-L-14-336-quickgelu/openai
  # Needed for a model with no known threshold.
  threshold: null
  extraArgs: []
  gpu: nvidia.com/gpu
  cacheSize: 5Gi
  replicas: 1
  # The target is items waiting per pod.
  autoscaling: { enabled: false, maxReplicas: 4, target: 8 }
  resources:
    requests: { cpu: "2", memory: 6Gi }

reward:
  url: ""
  model: RLHFlow/ArmoRM-Llama3-8B-v0.1
  threshold: null
  extraArgs: []
  gpu: nvidia.com/gpu
  cacheSize: 40Gi
  replicas: 1
  autoscaling: { enabled: false, maxReplicas: 4, target: 16 }
  resources:
    requests: { cpu: "2", memory: 20Gi }

# Stored responses, which the gateway's replicas share. By default, a Valkey without a disk.
# It also takes nodeSelector, tolerations, affinity, priorityClassName, podAnnotations and podLabels.
store:
  # False: nothing is stored, and a request that names a stored response gets a 404.
  enabled: true
  mebibytes: 512
  # A Secret with the URL of your own Valkey or Redis. The chart then runs none.
  url:
    existingSecret: ""
    key: url
  # A Secret with a password of letters and digits. Empty: Helm makes one, and keeps it.
  # Set it if the chart is rendered without the cluster, as by Argo CD.
  password:
    existingSecret: ""
    key: password
  image: docker.io/valkey/valkey:9.1.0
  # The memory limit follows from `mebibytes`, unless you set it.
  resources:
    requests: { cpu: 100m, memory: 256Mi }

# Any UID works. On OpenShift, set these three to null.
podSecurityContext:
  runAsUser: 2000
  runAsGroup: 0
  fsGroup: 2000

# Only the gateway may reach the worker and the guards.
networkPolicy:
  enabled: true
  # NetworkPolicy peers that may call the guards too, such as another release's gateway.
  guardsFrom: []
  # NetworkPolicy peers that may scrape them too. Metrics share the API's port: keep this narrow.
  metricsFrom: []

# Exposes /v1 and nothing else.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  # The labels by which your Prometheus selects them.
  labels: {}
  # ConfigMaps for Grafana's sidecar.
  dashboards: false
  dashboardLabels:
    grafana_dashboard: "1"
  # Where KEDA reads the queues.
  prometheusUrl: ""

tracing:
  # An OTLP/HTTP collector. Traces are off without one.
  endpoint: ""
