"""Who runs where and when, and who gives way."""
