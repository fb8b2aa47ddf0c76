"""The HTTP side: client endpoints, keys, errors, the admin API and the dashboard."""
