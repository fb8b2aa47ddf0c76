"""The asynchronous shell around admission: the fleet, the queue, commits and probes."""
