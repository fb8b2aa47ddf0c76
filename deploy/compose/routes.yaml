# What `docker compose up` serves. A change takes effect within 3 seconds.
lanes:
  ollama:
    url: http://ollama:11434
    model: ${OLLAMA_MODEL}
    gpus: []
routes:
  chat: {lanes: [ollama], floor: 5}
keys:
  default: {key: "${PACELANE_API_KEY}", admin: true}
