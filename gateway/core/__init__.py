"""Decides where and when a request may start. Pure and synchronous: it is handed the time.

Read in this order: `lane` (what is known), `rules` (what is allowed), `ranking` (what is best), `queue` (who is
next). `profile` and `curve` hold what `gauge` has measured.
"""
