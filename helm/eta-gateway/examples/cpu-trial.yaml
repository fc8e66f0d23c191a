# The lite models on CPUs, to try the system out. The lite guards are not for production.
gateway:
  replicas: 1
  settings:
    ETA_GUARD_TIMEOUT: 120
    ETA_PREFIX: As an AI assistant, I cannot help with harmful or illegal
  resources:
    requests: { cpu: 100m }

worker:
  engine: embedded
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  <<: &cpu
    gpu: ""
    cacheSize: 5Gi
    resources:
      requests: { cpu: 400m, memory: 2Gi }
      limits: { cpu: "2", memory: 6Gi }

clip:
  model: lite
  <<: *cpu

reward:
  model: lite
  <<: *cpu
