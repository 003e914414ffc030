# Each target makes the environment that it needs, under this folder.
PYTHON ?= python3
BASE := .venv/base
DEV := .venv/dev
RUN := PATH="$(CURDIR)/$(DEV)/bin:$$PATH:$(CURDIR)/.tools/nats/usr/sbin"

.PHONY: demo test lint broker bench simulate chaos fuzz soak cartpole image validate constraints

demo: $(BASE)/ready
	$(BASE)/bin/collector demo

test: lint broker
	$(RUN) pytest -n auto --maxprocesses 4 --dist worksteal

lint: $(DEV)/ready
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

bench: $(DEV)/ready broker
	for name in recording throughput scale nats shards frames tensorize recorders; do \
		$(RUN) python -m benchmarks.$$name || exit 1; \
	done

simulate: $(DEV)/ready
	$(RUN) python -m tests.simulation --seeds 10000

chaos: $(DEV)/ready broker
	$(RUN) python -m tests.chaos.chaos

soak: $(DEV)/ready
	$(RUN) python -m tests.chaos.soak

fuzz: $(DEV)/ready
	$(RUN) python -m tests.fuzz

cartpole: $(DEV)/ready
	$(RUN) python -m examples.cartpole.check

image: $(DEV)/ready
	$(RUN) python -m deploy.image

validate: $(DEV)/ready
	$(RUN) pytest tests/deploy -k validator

broker:
	@$(RUN) sh tests/support/get-nats-server.sh .tools/nats

$(BASE)/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(BASE)
	$(BASE)/bin/pip install --quiet -c constraints.txt -e .
	touch $@

$(DEV)/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

# Pins what is in the development environment, after you have upgraded something there.
constraints: $(DEV)/ready
	$(DEV)/bin/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt
