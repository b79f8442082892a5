# The first Python on PATH that is 3.14 or later; override it with `make PYTHON=...`.
PYTHON ?= $(or $(shell for name in python3 python3.15 python3.14; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null && echo $$name && break; \
	done),$(error Perdure needs Python 3.14 or later))

BIN := .venv/bin
PEERS := .venv-bench
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
DEVELOPMENT := --editable '.[all]' --group dev

# Tests start many processes, and without cached bytecode each would recompile the source.
unexport PYTHONDONTWRITEBYTECODE

# Arguments for a target's command: make bench ARGS='--workloads latency', or ARGS=--help
ARGS ?=

.PHONY: demo test lint bench simulate chaos constraints

demo: .venv/.runtime
	@id=order-$$(date +%s)-$$$$; set -x; \
	$(BIN)/perdure run examples/order/app.py:order @examples/order/order.json --id $$id && \
	$(BIN)/perdure history $$id

test: lint
	$(BIN)/pytest --numprocesses 3 --dist loadfile $(ARGS)

lint: .venv/.development
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

simulate: .venv/.development
	$(BIN)/python -m tests.simulation $(ARGS)

chaos: .venv/.development
	$(BIN)/python -m tests.chaos $(ARGS)

bench: $(PEERS)/.peers
	$(PEERS)/bin/python -m benchmarks $(ARGS)

# Pins every package at its latest release.
constraints:
	$(PYTHON) -m venv --clear .venv-latest
	.venv-latest/bin/python $(PIP_INSTALL) $(DEVELOPMENT)
	{ echo '# Written by `make constraints`.'; \
	  .venv-latest/bin/python -m pip freeze --exclude-editable; } > constraints.txt
	rm -rf .venv-latest

.venv/bin/pip $(PEERS)/bin/pip: %/bin/pip:
	$(PYTHON) -m venv $*

.venv/.runtime: pyproject.toml constraints.txt | .venv/bin/pip
	$(BIN)/python $(PIP_INSTALL) --constraint constraints.txt --editable .
	@touch $@

.venv/.development: pyproject.toml constraints.txt | .venv/bin/pip
	$(BIN)/python $(PIP_INSTALL) --constraint constraints.txt $(DEVELOPMENT)
	@touch $@ .venv/.runtime

# The engines to compare with, at their latest releases. The Restate and Temporal servers come from
# npm and conda-forge. If either install fails, the benchmark reports that engine as skipped.
$(PEERS)/.peers: pyproject.toml | $(PEERS)/bin/pip
	$(PEERS)/bin/python $(PIP_INSTALL) --upgrade --editable '.[all]' --group bench
	-npm install --silent --ignore-scripts --prefix $(PEERS)/restate @restatedev/restate-server@latest
	-micromamba create --quiet --yes --prefix $(CURDIR)/$(PEERS)/temporal --channel conda-forge temporalio-cli
	@touch $@
