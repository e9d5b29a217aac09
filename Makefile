PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt

# Many tests wait for processes or timeouts, so a second job fills the idle cores.
MAKEFLAGS += --jobs=2

.PHONY: bench bench-gpu demo docs scores test test-cpu test-interpreted test-stand-in test-gpu test-long test-lowest lint

demo: .venv/runtime.stamp
	PYTHONDONTWRITEBYTECODE= $(BIN)/jagline demo

test: test-cpu test-interpreted test-stand-in

# The tests start many processes, and each would compile the package again without its cached bytecode.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist worksteal

test-cpu: .venv/dev.stamp
	$(PYTEST)

test-interpreted: .venv/dev.stamp
	TRITON_INTERPRET=1 $(PYTEST) tests/interpreted

test-stand-in: .venv/dev.stamp
	JAGLINE_TEST_STAND_IN=1 $(PYTEST) tests/stand_in

# The GPU targets install nothing. They use .venv if there is one, and otherwise the packages that PYTHON has.
ON_GPU := PYTHONDONTWRITEBYTECODE= PYTHONPATH=$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH} $(or $(wildcard $(BIN)/python),$(PYTHON))

test-gpu:
	JAGLINE_TEST_GPU=1 $(ON_GPU) -m pytest -n auto --maxprocesses 10 --dist worksteal tests/gpu tests/compatibility $(ARGS)

bench-gpu:
	$(ON_GPU) benchmarks/gpu.py $(ARGS)

# Launchers that are not installed are skipped, with the reason.
test-long: .venv/dev.stamp
	$(PIP) --editable '.[ray]'
	JAGLINE_KILLS=100 $(BIN)/pytest -m '' tests/cluster/test_random_kills.py
	$(BIN)/pytest -m long
	JAGLINE_TEST_STAND_IN=1 $(BIN)/pytest -m long tests/stand_in

test-lowest: .venv-lowest/stamp
	PYTHONDONTWRITEBYTECODE= .venv-lowest/bin/pytest $(or $(ARGS),-n 2 --dist worksteal)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev.stamp
	$(BIN)/python scripts/reference.py

# Rewrites the tables of docs/performance.md. Some peers call out, so they run in a network namespace of their own.
bench: .venv/dev.stamp .peers/stamp
	unshare -rn sh -ec 'ip link set lo up; for job in loading first_batch ctr overhead workers sharing saving \
		packing predicting scoring_at_scale serving ranking exporting large_log; do \
		PYTHONPATH=.peers $(BIN)/python benchmarks/$$job.py --write; done'
	test -z "$$JAGLINE_DATA" || $(BIN)/python benchmarks/overview.py --write

# Prints the scores that the recipes' pages give. It takes hours, and goes on from .scores if it was stopped.
scores: .venv/dev.stamp .peers/stamp
	test -d "$$JAGLINE_DATA" && mkdir -p .scores
	unshare -rn env PYTHONPATH=.peers $(BIN)/python benchmarks/tables.py --keep .scores/tables.jsonl
	$(BIN)/python benchmarks/days.py
	$(BIN)/python benchmarks/recommend.py scores "$$JAGLINE_DATA"
	$(BIN)/python benchmarks/scores.py .scores

.peers/stamp: benchmarks/peers.txt | .venv/dev.stamp
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .peers --requirement $<
	touch $@

.venv/runtime.stamp: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jagline needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

# pip keeps one core busy. On the other, the demo compiles the bytecode and the kernels that the tests will need.
.venv/dev.stamp: .venv/runtime.stamp
	PYTHONDONTWRITEBYTECODE= $(BIN)/jagline demo > /dev/null 2>&1 & $(PIP) --editable '.[dev]' && wait
	touch $@

.venv-lowest/stamp: pyproject.toml scripts/lowest_versions.py
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python scripts/lowest_versions.py > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet --no-compile --constraint $(@D)/constraints.txt --editable '.[dev]'
	touch $@
