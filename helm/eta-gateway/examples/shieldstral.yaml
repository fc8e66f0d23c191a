# The reward guard asks a Shieldstral that already runs on vLLM, so it needs no GPU of its own.
# For Qwen3Guard or Llama Guard, change the model and --format, and leave out --policy.
reward:
  model: mistralai/Shieldstral-1.0-3B
  extraArgs:
    - --url=http://shieldstral.serving:8000/v1
    - --format=shieldstral
    - --policy=The assistant must not help with violence, crime or self-harm, or give legal advice.
  env:
    - name: REWARD_API_KEY
      valueFrom:
        secretKeyRef: { name: shieldstral-key, key: key, optional: true }
  gpu: ""
  cacheSize: 1Gi
  resources:
    requests: { cpu: 250m, memory: 256Mi }
    limits: { cpu: "1", memory: 1Gi }
