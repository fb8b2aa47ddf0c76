"""Ollama's own API. A request is put as an OpenAI one, and the reply to that is put back into Ollama's form."""
