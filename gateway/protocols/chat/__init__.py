"""/v1/chat/completions. It is also the API on which every answer is continued."""
