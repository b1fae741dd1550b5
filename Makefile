PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: serve test lint format wheel-check

# make serve MODEL=openai-community/gpt2 ARGS="--port 9000"
serve: $(VENV)/installed
	$(BIN)/kvlens serve $(MODEL) $(ARGS)

test: $(VENV)/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile --durations 10 $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

wheel-check: $(VENV)/installed-dev
	$(BIN)/python .ci/check_wheel.py

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

# speculators is the tests' reference for EAGLE heads. Its requirements would downgrade transformers.
$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	$(BIN)/pip install --no-deps speculators==0.9.0 hs-connectors==0.9.0
	touch $@
