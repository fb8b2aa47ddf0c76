"""Where jobs are kept: SQLite, or PostgreSQL for replicas. The SQL is the same for both.

Each function of `owners`, `files`, `jobs` and `lines` takes a connection, and `Database.run` makes it one transaction.
Rows are locked in one order, so that replicas cannot deadlock: a job, then its lines, then files.
"""
