apiVersion: v2
name: pacelane
description: An OpenAI-compatible gateway that keeps a speed floor on your own GPUs
type: application
version: 0.3.0
appVersion: "0.3.0"
kubeVersion: ">=1.30.0-0"  # for the preStop `sleep` action
keywords: [llm, gateway, openai, llama.cpp, ollama, vllm]
annotations:
  licenses: Apache-2.0
