# The least that installs: one lane and one key.
config:
  lanes:
    ollama:
      url: http://ollama:11434
apiKey: not-a-secret
