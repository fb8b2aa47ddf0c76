"""/v1/responses, without the state that a server may keep between requests."""
