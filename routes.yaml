# What `make run` serves: one small model on a llama.cpp and on an Ollama. Copy it and describe your own servers.
# `pacelane check` validates this file, and `pacelane schema` prints a JSON Schema for your editor.
# A running gateway picks up changes within 3 seconds. ${NAME:-default} reads an environment variable.

# A lane is one model on one engine process. Only `url` is needed: the engine, its model, its slots and its
# context are detected. `make run` starts both engines on free ports and sets the variables below.
lanes:
  llama-cpp:
    url: ${LLAMA_CPP_URL:-http://localhost:8080}
    # Lanes that share a GPU slow each other down, so they are admitted together. [0, 1] names the cards that a
    # lane uses. [] is a CPU lane, which shares memory bandwidth with the other CPU lanes on its host.
    gpus: []
  ollama:
    url: ${OLLAMA_URL:-http://localhost:11434}
    model: ${OLLAMA_MODEL:-smollm2}     # which of the server's models this lane is
    gpus: []
    # slots: 1                          # Ollama does not report OLLAMA_NUM_PARALLEL; say so here if you raise it
    # speed: {decode: 50, prefill: 400} # tokens a second for one stream; a guess that measurement replaces

# A route is a model name that clients ask for. Without this section, each model is offered under its own name.
routes:
  chat:
    lanes: [llama-cpp, ollama]          # equals: a request takes the one predicted to finish first
    # Tokens a second that each reply should keep. A request can ask for its own with the model name `chat@10`.
    floor: 5
    # below_floor: serve                # when no lane can reach the floor: serve on the fastest, or refuse
    # fallback: [small]                 # lanes used only when none of the above is able, never when they are busy
    # aliases: [gpt-4o]                 # more names for this route
    # max_wait: 240                     # seconds in the queue before a 429
    # start_within: 5                   # seconds to the first token; less urgent work is paused to meet it
    # late: serve                       # when a request will miss that: serve it anyway, or refuse
    # pause: auto                       # never: an answer is not paused once it has begun
    # continuation: same-model          # finish a broken stream on another lane: same-model, any or never

# Seconds. These are the defaults.
# timeouts: {connect: 3, first_token: 600, idle: 120, heartbeat: 30, shutdown: 600}

# Without keys, anyone who can reach the port may use the gateway. By default it listens only on loopback.
# keys:
#   my-app: {key: "${MY_APP_KEY}", routes: [chat]}
#   ops: {key: "${OPS_KEY}", admin: true}
