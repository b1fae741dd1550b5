# Two replicas on the CPU behind vllm-router, sharing a Valkey tier. It stands alone:
#   docker compose -f compose.fleet.yaml up --build -d
# Variables come from the shell, or from .env in this folder; docs/scaling.md lists them.

name: kvlens-fleet

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  read_only: true
  tmpfs: [/tmp]

x-replica: &replica
  <<: *service
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args:
      DEVICE: cpu
  command: ${SERVE_ARGS:---cache-memory 2GiB}
  cpus: ${REPLICA_CPUS:-1} # its threads follow this
  environment:
    KVLENS_API_KEY: ${KVLENS_API_KEY:?set it to a secret, such as the output of openssl rand -hex 32}
    KVLENS_REMOTE_CACHE: redis://:${VALKEY_PASSWORD:?set it to the output of openssl rand -hex 32}@valkey:6379
    HF_TOKEN: ${HF_TOKEN:-}
  volumes:
    - models:/models
    - kernels:/kernels
  networks: [default, tier]
  depends_on: [valkey]
  stop_grace_period: 20s # the server drains for 10

services:
  # It gets no key. It passes each caller's on, and would lend its own to any caller.
  router:
    <<: *service
    build:
      context: .
      dockerfile: router.Dockerfile
    # Its circuit breaker must open within 5 tries, or a request spends all on a dead replica.
    command: >-
      --host 0.0.0.0 --port 8000 --policy cache_aware
      --cb-failure-threshold 3 --health-check-interval-secs 2 --worker-startup-check-interval 2
      --worker-urls http://replica-1:8000 http://replica-2:8000
    init: true
    ports: ["127.0.0.1:8000:8000"] # its routes that add and remove workers ask for no key
    depends_on:
      replica-1: { condition: service_healthy }
      replica-2: { condition: service_healthy }

  # Their own ports are for `kvlens cache`, the dashboard, and the routes that the router breaks.
  replica-1:
    <<: *replica
    ports: ["127.0.0.1:8001:8000"]

  replica-2:
    <<: *replica
    ports: ["127.0.0.1:8002:8000"]

  # It holds prompts, so only the replicas reach it, and it writes nothing to disk.
  valkey:
    <<: *service
    image: valkey/valkey:9.1
    user: valkey
    command: >-
      valkey-server --requirepass ${VALKEY_PASSWORD:?} --save ""
      --maxmemory ${VALKEY_MEMORY:-4gb} --maxmemory-policy allkeys-lru
    networks: [tier]

networks:
  tier:
    internal: true

volumes:
  models:
  kernels:
