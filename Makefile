# Each target makes the environment that it needs, under this folder.
PYTHON ?= python3
BASE := .venv/base
DEV := .venv/dev
LOWEST := .venv/lowest
RUN := PATH="$(CURDIR)/$(DEV)/bin:$$PATH:$(CURDIR)/.tools/nats/usr/sbin"

# `make test-nats NATS=2.10`, and likewise `chaos` and `bench`, take nats-server from another Debian
# suite: NATS is 2.10 or newest. Without it, the server is this machine's own.
NATS :=
SUITE_2.10 := trixie
SUITE_newest := sid
ifdef NATS
export NATS_SERVER := $(CURDIR)/.tools/nats-$(NATS)/usr/sbin/nats-server
endif
NATS_TESTS := $(wildcard tests/test_nats*.py tests/*/test_nats*.py) tests/transport/nats \
	tests/chaos/test_short_runs.py tests/chaos/test_training.py \
	tests/test_topologies.py tests/sinks/test_contract.py tests/deploy/test_compose.py

# The tests that start few processes, or none.
QUICK_TESTS := tests/test_layout.py tests/test_ranking.py tests/wire tests/client/test_values.py \
	tests/spool tests/simulation/test_stories.py tests/compatibility/test_interface.py

.PHONY: demo check test docs pictures test-lowest test-nats test-newer-nats lint broker minio bench simulate chaos chaos-s3 fuzz soak cartpole lerobot bench-lerobot image validate constraints

demo: $(BASE)/ready
	$(BASE)/bin/collector demo

check: lint
	$(RUN) pytest -q -n auto --maxprocesses 4 --dist worksteal $(QUICK_TESTS)
	$(RUN) python -m tests.simulation --seeds 50

test: lint docs broker
	$(RUN) pytest -n auto --maxprocesses 4 --dist worksteal

test-lowest: $(LOWEST)/ready
	$(LOWEST)/bin/pytest -q -n auto --maxprocesses 4 --dist worksteal $(QUICK_TESTS)

test-nats: $(DEV)/ready broker
	$(RUN) pytest -n auto --maxprocesses 4 --dist worksteal $(NATS_TESTS)

test-newer-nats:
	$(MAKE) test-nats NATS=2.10
	$(MAKE) test-nats NATS=newest

lint: $(DEV)/ready
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

# Builds the manual into build/site. A broken link or docstring fails it.
docs: $(DEV)/ready
	$(RUN) python -m mkdocs build --config-file docs/site/mkdocs.yml

# Makes docs/pictures again from real runs; ARGS=status makes only that one.
pictures: $(DEV)/ready
	$(RUN) python -m docs.pictures.make $(ARGS)

bench: $(DEV)/ready broker minio
	for name in recording throughput scale reading dataset batched cameras groups nats bucket shards large frames tensorize recorders; do \
		$(RUN) python -m benchmarks.$$name || exit 1; \
	done

simulate: $(DEV)/ready
	$(RUN) python -m tests.simulation --seeds 10000

chaos: $(DEV)/ready broker
	$(RUN) python -m tests.chaos.chaos $(ARGS)
	$(RUN) python -m tests.chaos.training $(ARGS)
	COMPACT_KILLS=20 $(RUN) pytest -q tests/stages/compact/test_kills.py

chaos-s3: $(DEV)/ready minio
	$(RUN) python -m tests.chaos.bucket $(ARGS)

soak: $(DEV)/ready
	$(RUN) python -m tests.chaos.soak

fuzz: $(DEV)/ready
	$(RUN) python -m tests.fuzz

cartpole: $(DEV)/ready
	$(RUN) python -m examples.cartpole.check

# These install LeRobot under .tools, unless LEROBOT_ENV names an environment that has it.
lerobot: $(DEV)/ready
	$(RUN) python -m tests.lerobot.against_lerobot

bench-lerobot: $(DEV)/ready
	$(RUN) python -m benchmarks.lerobot $(ARGS)

image: $(DEV)/ready
	$(RUN) python -m deploy.image

validate: $(DEV)/ready
	$(RUN) pytest tests/deploy -k validator

broker:
ifdef NATS
	@sh tests/support/get-nats-server.sh .tools/nats-$(NATS) \
		$(or $(SUITE_$(NATS)),$(error NATS is 2.10 or newest, not $(NATS)))
	@$(NATS_SERVER) --version
else
	@$(RUN) sh tests/support/get-nats-server.sh .tools/nats
endif

# Without it, the tests of S3 are skipped.
minio:
	@[ -n "$$MINIO_SERVER" ] || sh tests/support/get-minio.sh .tools/minio

$(BASE)/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(BASE)
	$(BASE)/bin/pip install --quiet -c constraints.txt -e .
	touch $@

$(DEV)/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

# Without Minari, which needs a newer numpy than we do.
$(LOWEST)/ready: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(PYTHON) tests/support/lowest.py > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/pip install --quiet -c $(LOWEST)/constraints.txt \
		-e '.[torch,rerun,sb3,pettingzoo,lerobot,s3]' \
		hypothesis jsonschema pytest pytest-asyncio pytest-timeout pytest-xdist zstandard
	touch $@

# Pins what is in the development environment, after you have upgraded something there.
constraints: $(DEV)/ready
	$(DEV)/bin/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt
