# The gateway and the paper's guards, in front of a vLLM that already runs.
# For llama.cpp, add ETA_WORKER_ENGINE: llamacpp to gateway.settings, and start it with -np 6.
# For Ollama or a hosted API, which cannot align, add ETA_ON_FLAG: refuse.
worker:
  url: http://vllm.serving:8000/v1
  apiKey:
    existingSecret: vllm-key

hubToken:
  existingSecret: hub-token
