# The paper's models on NVIDIA GPUs, with vLLM as the worker:
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
# The defaults suit one 48 GB card. docs/compose.md has the other layouts.

x-guard-gpu: &guard-gpu
  resources:
    reservations:
      devices: [{ driver: nvidia, device_ids: ["${GUARD_GPU:-0}"], capabilities: [gpu] }]

services:
  gateway:
    environment:
      ETA_GUARD_TIMEOUT: ${ETA_GUARD_TIMEOUT:-} # The gateway's own default.
      ETA_PREFIX: ${ETA_PREFIX:-}

  worker:
    build: !reset null
    image: docker.io/vllm/vllm-openai:v0.32.0
    user: "2000:0" # As in the guards' image, since they share the model cache.
    entrypoint: [vllm, serve]
    command:
      - llava-hf/llava-1.5-7b-hf
      - --chat-template=/templates/llava-1.5.jinja # For this model only.
      - --host=0.0.0.0
      - --port=8000
      - --max-model-len=4096
      - '--limit-mm-per-prompt={"image":4}' # An image takes 576 tokens.
      - --gpu-memory-utilization=${WORKER_GPU_FRACTION:-0.5}
      - --shutdown-timeout=60
      - --disable-access-log-for-endpoints=/health,/metrics,/v1/models
    environment: !override
      HF_TOKEN: ${HF_TOKEN:-}
      HF_HUB_CACHE: /models/hub
      HOME: /tmp
      USER: eta
      VLLM_CACHE_ROOT: /models/vllm
      VLLM_NO_USAGE_STATS: "1"
    volumes: ["./helm/eta-gateway/files/llava-1.5.jinja:/templates/llava-1.5.jinja:ro"]
    shm_size: 2gb
    healthcheck:
      test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:8000/health"]
      interval: 10s
      start_period: 60m
    # vLLM sizes its cache by watching the card's free memory, so the guards must be done loading.
    depends_on:
      clip: { condition: service_healthy }
      reward: { condition: service_healthy }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["${WORKER_GPU:-0}"], capabilities: [gpu] }]

  clip:
    command:
      [guard, clip, --model, ViT-L-14-336-quickgelu/openai, --device, cuda, --host, 0.0.0.0, --port, "8000"]
    deploy: *guard-gpu

  reward:
    command:
      [guard, reward, --model, RLHFlow/ArmoRM-Llama3-8B-v0.1, --device, cuda, --host, 0.0.0.0, --port, "8000"]
    deploy: *guard-gpu
