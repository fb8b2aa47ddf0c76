"""/v1/completions, and the stream of choices that chat shares with it."""
