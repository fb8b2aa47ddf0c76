"""/v1/messages and its count_tokens: Anthropic's API."""
