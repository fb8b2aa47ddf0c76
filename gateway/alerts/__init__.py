"""Alerts to a webhook.

`service` looks at the gateway every few seconds, through `lanes` and `promises`. `news` compares what it sees with what
has been told, which `memory` keeps alike on all replicas. `wording` makes the alerts, and `webhook` delivers them.
"""
