PYTHON ?= python3
BIN := .venv/bin

.PHONY: help run test lint test-install test-llamacpp test-vllm test-npm test-codex test-store test-browser chaos bench bench-gpu constraints

help: ## List the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 18

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[models,dev]'
	touch $@

run: .venv/installed ## Start the lite stack on port 8000; ARGS go to `eta up`
	@$(BIN)/eta up $(ARGS)

test: .venv/installed ## Run the tests, some of them on the lite models' real weights
	$(BIN)/pytest $(ARGS)

lint: .venv/installed ## Check style, types and the direction of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-llamacpp: .venv/installed ## Run the real-weights tests through llama.cpp (needs micromamba)
	$(BIN)/pytest tests/end_to_end --engine llamacpp

test-vllm: .venv/installed ## Run the real-weights tests through vLLM (needs micromamba)
	$(BIN)/pytest tests/end_to_end --engine vllm

test-install: .venv/installed ## Build a wheel, and run the gateway from it without torch
	$(BIN)/pytest -m tools tests/test_installation.py

test-npm: .venv/installed ## Call the gateway with the openai npm package and the Vercel AI SDK (needs Node.js)
	$(BIN)/pytest -m tools tests/clients

test-codex: .venv/installed ## Call the gateway with Codex CLI (needs Node.js, 400 MB)
	$(BIN)/pytest -m tools tests/clients/check_codex.py

.tools/valkey/done:
	micromamba create -qy -p "$(CURDIR)/$(@D)" -c conda-forge valkey-server=9.1.0
	touch $@

test-store: .venv/installed .tools/valkey/done ## Store responses in a real Valkey (needs micromamba)
	$(BIN)/pytest -m tools tests/gateway/store

test-browser: .venv/installed ## Use the playground and the review page in a headless browser (needs Chromium on PATH)
	$(BIN)/pytest -m tools tests/playground tests/evaluation/review

chaos: .venv/installed ## Send 10,000 requests while the back ends are killed, stalled and garbled; then fill the memory
	$(BIN)/python -m tests.chaos
	$(BIN)/python -m tests.memory

bench: .venv/installed ## Run every benchmark, on an otherwise idle machine
	for name in overhead scale release decoding first_token worker reward clip search; do $(BIN)/python -m benchmarks.$$name || exit; done
	for name in release search; do $(BIN)/python -m benchmarks.$$name --real || exit; done

bench-gpu: .venv/installed ## Time the paper's full-size architectures, with random weights, on an 80 GB GPU
	for name in reward clip search; do $(BIN)/python -m benchmarks.$$name --size paper || exit; done

constraints: ## Pin the newest versions that work together
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --editable '.[models,dev]'
	{ echo '# The versions that the tests ran with. `make constraints` renews them.'; \
	  $(BIN)/pip freeze --exclude-editable; } > constraints.txt

include docker/images.mk
