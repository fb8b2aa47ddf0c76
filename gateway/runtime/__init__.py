"""The asyncio shell round the scheduler: its driver, discovery, the gateway's own requests and its stores."""
