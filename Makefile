PYTHON ?= python3
# Tests mostly wait, so there are more of these than cores. With 0, they run in one process.
WORKERS ?= 3
BIN := .venv/bin
# Two markers: .venv holds what serving needs, or that and the development tools.
SERVING := .venv/.serving
INSTALLED := .venv/.installed

.PHONY: help install python downloads run test simulate lint format constraints test-clients test-image bench bench-review bench-interfaces bench-floor bench-jobs bench-growth bench-soak bench-real bench-plan

help:
	@echo "make run          serve routes.yaml in front of a real llama.cpp and a real Ollama"
	@echo "make test         run every test; ARGS='tests/config -x' passes arguments to pytest, COVERAGE=1 reports coverage"
	@echo "make simulate     check invariants on random fleets in virtual time; SEEDS=200 is the default, SEED=7 replays a fleet"
	@echo "make test-clients try Codex, Claude Code, Ollama's clients, the Node SDK, AIPerf, Inspect and llm-comply; a large download"
	@echo "make test-image   build the image with buildah and run it, as root; BASE=debootstrap needs no image registry"
	@echo "make bench        measure overhead beside vllm-router, LiteLLM and nginx; ARGS=--quick shortens a benchmark"
	@echo "make bench-review measure a review job beside chat, against HAProxy and vllm-router; ARGS=--real uses llama.cpp"
	@echo "make bench-interfaces time every API, page and command, on small and large inputs"
	@echo "make bench-floor  measure good requests and work done beside HAProxy, on simulated engines; TRACE=FILE replays a trace"
	@echo "make bench-real   measure floors kept on real llama.cpp"
	@echo "make bench-plan   compare what pacelane plan predicts with a run; ARGS=--real uses llama.cpp, ARGS=--day times a plan"
	@echo "make bench-growth measure cost at ten times the lanes, waiters and request size"
	@echo "make bench-jobs   measure what starting a large job, and running a line, cost the gateway"
	@echo "make bench-soak   check replies, memory, tasks and sockets through 100,000 requests, with jobs, pauses, faults and reloads"
	@echo "make lint         check style, types and the direction of imports"
	@echo "make format       fix style"
	@echo "make install      install the development tools, as all of the above but make run do when they need them"
	@echo "make constraints  pin the newest versions that pyproject.toml allows"

install: $(INSTALLED)

# Once .venv is there, its Python is the one that counts.
python:
	@test -x $(BIN)/python || $(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Pacelane needs Python 3.11 or later. Name one: make PYTHON=python3.11")'

downloads: python
	@$(or $(wildcard $(BIN)/python),$(PYTHON)) -m scripts.downloads

$(SERVING): pyproject.toml constraints.txt | downloads
	@echo "To download: Python packages, about 35 MB, into .venv"
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[model]'
	@touch $@

$(INSTALLED): pyproject.toml constraints.txt | python
	@echo "Installing Pacelane and its development tools into .venv, about 570 MB on disk"
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@ $(SERVING)

# exec lets a signal sent to make reach the process that stops the engines.
run: $(SERVING)
	@exec $(BIN)/python -m scripts.run

# Tests start hundreds of gateways, and where Python is told to write no bytecode, each would compile the source.
test: $(INSTALLED)
	$(BIN)/python -m compileall -q gateway
ifdef COVERAGE
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest $(ARGS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report
else
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup $(ARGS)
endif

simulate: $(INSTALLED)
	@exec $(BIN)/python -m tests.simulation $(if $(SEED),--seed $(SEED)) $(if $(SEEDS),--seeds $(SEEDS)) $(if $(REQUESTS),--requests $(REQUESTS)) $(ARGS)

# The time limit leaves room for a first run to install the clients.
test-clients: $(INSTALLED)
	$(BIN)/pytest tests/clients -o python_files='check_*.py' --timeout 900 $(ARGS)

test-image: $(INSTALLED)
	IMAGE_BASE=$(BASE) $(BIN)/pytest tests/image -o python_files='check_*.py' --timeout 1800 $(ARGS)

bench: $(INSTALLED)
	@exec $(BIN)/python -m bench.overhead $(ARGS)

bench-floor: $(INSTALLED)
	@exec $(BIN)/python -m bench.floor $(if $(TRACE),--trace "$(TRACE)") $(if $(DOCUMENTS),--documents "$(DOCUMENTS)") $(ARGS)

bench-review bench-interfaces bench-jobs bench-growth bench-soak bench-real bench-plan: bench-%: $(INSTALLED)
	@exec $(BIN)/python -m bench.$* $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict gateway
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix --exit-zero --quiet .
	$(BIN)/ruff format .

# A fresh environment keeps out whatever else has been installed in .venv.
constraints:
	set -e; fresh=$$(mktemp -d); trap 'rm -rf "$$fresh"' EXIT; \
	$(PYTHON) -m venv "$$fresh"; \
	"$$fresh/bin/pip" install --quiet --no-compile --editable '.[dev]'; \
	"$$fresh/bin/pip" list --format freeze --exclude-editable --exclude pip --exclude setuptools > "$$fresh/pins"; \
	{ echo '# The versions that development and CI use. Written by `make constraints`.'; cat "$$fresh/pins"; } > constraints.txt
