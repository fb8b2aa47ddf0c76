"""Jobs: OpenAI's Files and Batch APIs.

A job's file is checked (`reading`), put in order (`order`) and stored as lines (`store`). The `runner` claims them, and
a `feeder` for each key and model sends them through the relay. `service` is what the APIs call, and `desk` starts it.
"""
