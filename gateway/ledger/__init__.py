"""Where leases, holds and drains live: in this process, or in Redis for several replicas."""
