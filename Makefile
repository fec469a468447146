PYTHON ?= python3
VENV ?= .venv
SUITE ?= quick
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt $(PIP_FLAGS)

.PHONY: bench test lint speed leaderboard

bench: $(VENV)/.installed
	$(BIN)/sepbench run $(SUITE) --out runs/$(basename $(notdir $(SUITE)))

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses auto --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

speed: $(VENV)/.installed-peers
	$(BIN)/sepbench speed

leaderboard: $(VENV)/.installed
	$(BIN)/sepbench run full --out runs/full
	$(BIN)/sepbench run images --out runs/images
	$(BIN)/sepbench run fashion --out runs/fashion
	$(BIN)/sepbench run mnist --out runs/mnist
	rm -rf leaderboard
	$(BIN)/sepbench claims --out leaderboard/claims
	$(BIN)/sepbench leaderboard runs/full runs/images runs/fashion runs/mnist --out leaderboard

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[$*]"
	touch $@ $(VENV)/.installed
