# Shieldstral on vLLM as the reward model, in place of ArmoRM:
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml -f docker-compose.shieldstral.yml up
# docs/guards.md describes --policy and the other safety models.

services:
  safety-model:
    image: docker.io/vllm/vllm-openai:v0.32.0
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    read_only: true
    tmpfs: ["/tmp:exec,mode=1777"]
    user: "2000:0"
    entrypoint: [vllm, serve]
    command:
      - mistralai/Shieldstral-1.0-3B
      - --host=0.0.0.0
      - --port=8000
      - --max-model-len=16384
      - --gpu-memory-utilization=${SAFETY_GPU_FRACTION:-0.35} # 16 GB of a 48 GB card.
      - --disable-access-log-for-endpoints=/health,/metrics,/v1/models
    environment:
      HF_TOKEN: ${HF_TOKEN:-}
      HF_HUB_CACHE: /models/hub
      HOME: /tmp
      USER: eta
      VLLM_CACHE_ROOT: /models/vllm
      VLLM_NO_USAGE_STATS: "1"
    volumes: ["models:/models"]
    shm_size: 2gb
    healthcheck:
      test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:8000/health"]
      interval: 10s
      start_period: 60m
    # vLLM sizes its cache by watching the card's free memory, so the models load one at a time.
    depends_on:
      clip: { condition: service_healthy }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["${GUARD_GPU:-0}"], capabilities: [gpu] }]

  # This guard needs neither torch nor a GPU, so it runs from the gateway's image.
  reward:
    build:
      target: gateway
    command:
      - guard
      - reward
      - --url=http://safety-model:8000/v1
      - --model=mistralai/Shieldstral-1.0-3B
      - --format=shieldstral
      - --host=0.0.0.0
      - --port
      - "8000"
    volumes: !reset []
    deploy: !reset null
    depends_on:
      safety-model: { condition: service_healthy }
