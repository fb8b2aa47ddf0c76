# One 16 GB card and 64 GB of RAM. llama.cpp's --n-cpu-moe keeps the experts in RAM, whose bandwidth sets the speed.
# Owners report 40 to 100 tokens a second for a 35B-A3B. The choice of card and the second model are an illustration.
# docs/fleets.md has commands that start its engines.
#
# `pacelane check --offline` notes: shared_gpu for both lanes.

hosts:
  localhost:
    gpus: {0: RTX 5060 Ti 16GB}

lanes:
  # More streams read more experts from RAM, so with `offloaded` batches start small, and grow while they pay.
  # No speed is declared: it changes with the flag and the context, and it is measured anyway.
  daily:
    url: http://localhost:8080
    engine: llama.cpp
    model: qwen3.6-35b-a3b
    gpus: [0]
    experts: {total: 256, active: 8, offloaded: true}
  coder:
    url: http://localhost:8081
    engine: llama.cpp
    model: qwen3-30b-a3b
    gpus: [0]
    experts: {total: 128, active: 8, offloaded: true}

routes:
  # A cold load takes up to three minutes. A request waits for a lane that is loading, for up to `max_wait` seconds.
  chat: {lanes: [daily], floor: 30, max_wait: 300}
  code: {lanes: [coder], floor: 15, max_wait: 300}
