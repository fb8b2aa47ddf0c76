"""Every decision. Nothing here does I/O or reads a clock: it is handed facts and the time, and returns commands.

Read in this order: `scheduler` (the facts), `messages`, `model.timeline` (a device's future), `policy.options` (what a
request could do there, and at what cost), `policy.repair` (who gives way) and `queue` (who is next).
"""
