# The gateway and the guards in front of a worker that you run. Set ETA_WORKER_URL in .env, and:
#   docker compose -f docker-compose.yml -f docker-compose.external-worker.yml up
# With docker-compose.gpu.yml for the guards, name this file after it.

services:
  gateway:
    environment:
      ETA_WORKER_URL: ${ETA_WORKER_URL:?set it in .env, as in http://host.docker.internal:8001/v1}
    extra_hosts: ["host.docker.internal:host-gateway"]
    depends_on: !override
      clip: { condition: service_healthy }
      reward: { condition: service_healthy }

  # A profile that nobody asks for, so it is neither built nor started.
  worker:
    profiles: [unused]
