# For the vllm profile: vLLM on the GPUs, and Ollama on the CPU while that is down.
hosts:
  docker: {agent: "http://agent:8401", agent_token: "${PACELANE_AGENT_TOKEN}"}
lanes:
  vllm:
    url: http://vllm:8000
    engine: vllm
    host: docker
    gpus: [0]
    slots: 16  # --max-num-seqs, which vLLM does not report
  ollama:
    url: http://ollama:11434
    model: ${OLLAMA_MODEL}
    host: docker
    gpus: []
routes:
  chat: {lanes: [vllm], fallback: [ollama], floor: 20}
keys:
  default: {key: "${PACELANE_API_KEY}", admin: true}
