# The gateway, Redis, PostgreSQL and an Ollama with a small model. docs/compose.md has the variables and GPU profiles.
#
#   export PACELANE_API_KEY=$(openssl rand -hex 24)
#   docker compose up --wait
name: pacelane

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  restart: unless-stopped

x-ollama-image: &ollama-image ollama/ollama:0.24.0

x-redis-image: &redis-image redis:8.2-alpine

x-all-gpus: &all-gpus
  resources:
    reservations:
      devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

services:
  gateway:
    <<: *confined
    build: .
    command: [serve]
    environment:
      PACELANE_API_KEY: &api-key ${PACELANE_API_KEY:-}
      PACELANE_AGENT_TOKEN: &agent-token ${PACELANE_AGENT_TOKEN:-${PACELANE_API_KEY:-}}
      PACELANE_CONFIG: /etc/pacelane/${PACELANE_ROUTES:-routes.yaml}
      PACELANE_REDIS: redis://redis:6379/0
      PACELANE_DATABASE: ${PACELANE_DATABASE:-postgresql://pacelane@/pacelane?host=/var/run/postgresql}
      PACELANE_DATABASE_PASSWORD: ${PACELANE_DATABASE_PASSWORD:-}
      OLLAMA_MODEL: &ollama-model ${OLLAMA_MODEL:-qwen2.5:0.5b}
    ports: ["${PACELANE_PUBLISH:-127.0.0.1:8400}:8400"]
    volumes:
      # The directory, since a mounted file goes stale once an editor replaces it.
      - ./deploy/compose:/etc/pacelane:ro
      - state:/var/lib/pacelane
      - postgres-socket:/var/run/postgresql
    networks: [default, ledger]
    depends_on:
      require-api-key: {condition: service_completed_successfully}
      redis: {condition: service_healthy}
      postgres: {condition: service_healthy}
      ollama-pull: {condition: service_completed_successfully}
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - &probe |
          import http.client, sys
          server = http.client.HTTPConnection(sys.argv[1])
          server.request("GET", sys.argv[2])
          sys.exit(server.getresponse().status != 200)
        - 127.0.0.1:8400
        - /readyz
      interval: 10s
      timeout: 5s
      start_period: 30s
    # Longer than `timeouts.shutdown` in routes.yaml, so that streams finish.
    stop_grace_period: 620s

  # Stops `up` when there is no key. A required variable would stop `down`, `logs` and `ps` as well.
  require-api-key:
    <<: *confined
    image: *redis-image  # for its shell
    user: nobody
    entrypoint:
      - /bin/sh
      - -c
      - 'test -n "$$PACELANE_API_KEY" || { echo "Set PACELANE_API_KEY to the key that clients will send." >&2; exit 1; }'
    environment:
      PACELANE_API_KEY: *api-key
    network_mode: none
    restart: "no"

  # Needs no password: only the gateway shares its network.
  redis:
    <<: *confined
    image: *redis-image
    user: redis
    command: [redis-server, --port, "6379", --save, "", --appendonly, "no"]
    networks: [ledger]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s

  # Keeps jobs. Needs no password: it has no network, and only the gateway shares its socket.
  postgres:
    <<: *confined
    image: postgres:17-alpine  # another major version cannot read the volume
    user: postgres
    command:
      - postgres
      # An error's detail and statement can quote a file's key.
      - --log_error_verbosity=terse
      - --log_min_error_statement=panic
      # So that a deleted file's key leaves the write-ahead log too, however little is written after it.
      - --wal_recycle=off
      - --archive_timeout=5min
    environment:
      POSTGRES_USER: pacelane
      POSTGRES_HOST_AUTH_METHOD: trust
    network_mode: none
    volumes:
      - postgres:/var/lib/postgresql/data
      - postgres-socket:/var/run/postgresql
    tmpfs: [/tmp]
    healthcheck:
      # Over its own loopback, where the server that the image starts to set up a new volume does not listen.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, pacelane]
      interval: 5s
      start_period: 60s

  ollama:
    image: *ollama-image
    volumes: [ollama:/root/.ollama]
    healthcheck:
      test: [CMD, ollama, list]
      interval: 5s
      start_period: 30s
    restart: unless-stopped

  # Downloads the model if Ollama lacks it, and exits.
  ollama-pull:
    image: *ollama-image
    entrypoint: [sh, -c, 'ollama show "$$OLLAMA_MODEL" >/dev/null 2>&1 || ollama pull "$$OLLAMA_MODEL"']
    environment:
      OLLAMA_HOST: http://ollama:11434
      OLLAMA_MODEL: *ollama-model
    depends_on:
      require-api-key: {condition: service_completed_successfully}
      ollama: {condition: service_healthy}

  # With PACELANE_ROUTES=llama-cpp.yaml
  llama-cpp:
    profiles: [llama-cpp]
    image: ${LLAMA_CPP_IMAGE:-ghcr.io/ggml-org/llama.cpp:server-cuda}
    command: [--host, 0.0.0.0, --port, "8080", --n-gpu-layers, "999", --parallel, "4", --ctx-size, "32768"]
    environment:
      LLAMA_ARG_HF_REPO: ${LLAMA_CPP_MODEL:-Qwen/Qwen2.5-1.5B-Instruct-GGUF:Q8_0}
      LLAMA_CACHE: /models
    volumes: [llama-cpp:/models]
    deploy: *all-gpus
    restart: unless-stopped

  # With PACELANE_ROUTES=vllm.yaml
  vllm:
    profiles: [vllm]
    image: ${VLLM_IMAGE:-vllm/vllm-openai:v0.32.0}
    command:
      ["${VLLM_MODEL:-Qwen/Qwen2.5-1.5B-Instruct}", --port, "8000", --max-model-len, "8192", --max-num-seqs, "16"]
    environment:
      CUDA_DEVICE_ORDER: PCI_BUS_ID  # so that card 0 is the one that the agent calls 0
    shm_size: 2g
    volumes: [vllm:/root/.cache/huggingface]
    deploy: *all-gpus
    restart: unless-stopped

  # Reports on this machine's GPUs, to the gateway here or to one elsewhere.
  agent:
    <<: *confined
    profiles: [agent, llama-cpp, vllm]
    build: .
    command: [agent]
    environment:
      PACELANE_AGENT_TOKEN: *agent-token
    ports: ["${PACELANE_AGENT_PUBLISH:-127.0.0.1:8401}:8401"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu, utility]}]
    healthcheck:
      test: [CMD, python, -c, *probe, "127.0.0.1:8401", /healthz]
      interval: 10s
      timeout: 5s

networks:
  ledger: {internal: true}

volumes:
  state:
  postgres:
  postgres-socket:
  ollama:
  llama-cpp:
  vllm:
