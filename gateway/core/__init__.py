"""Every decision. Nothing here does I/O or reads a clock: it is handed facts and the time, and returns commands.

Read in this order: `scheduler` (the facts), `commands`, `rules` (what is allowed), `ranking` (what is best), `patience`
(whether to wait for better) and `queue` (who is next). `fleet` builds the servers, lanes and devices that they decide
about, and `speed/` learns from streams.
"""
