"""What replicas tell each other through Redis: leases, reservations and drains. A single gateway keeps only its drains.

`local` is the interface. `redis` joins what a replica has to say (`outbox`) and what it has heard (`mirror`) to the
connection (`link`). `outage` keeps a lane's slots while Redis stands still, and `secret` lets replicas know each
other's prompts. `spending` has the tokens that keys have used, `usage` shares the history's totals, and `questions`
asks the other replicas. `rights` reports what an ACL refuses.
`names`, `wire` and the Lua scripts are what releases must agree on.
"""
