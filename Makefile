# Each target sets up .venv first. To use an environment of your own: make PYTHON=python test
# ARGS goes to the command, as in: make peers ARGS="--filter pixels"
BASE ?= main
HEAD ?= .

# Only the modules that are used get compiled, at their first import, and that must be kept.
unexport PYTHONDONTWRITEBYTECODE

ifndef PYTHON
PYTHON := .venv/bin/python
extra = .venv/.has-$(1)
endif

.PHONY: demo docs test test-slow test-oldest test-newest test-install lint peers bench-compare bench-dashboard bench-gpu

demo: $(call extra,examples)
	$(PYTHON) examples/quickstart.py $(ARGS)

docs: $(call extra,docs)
	$(PYTHON) -m sphinx --fresh-env --fail-on-warning --quiet docs build/docs $(ARGS)
	@echo "Open build/docs/index.html"

# A test that hangs fails after five minutes, and shows where it was.
test: $(call extra,dev)
	$(PYTHON) -m pytest --numprocesses auto --maxprocesses 4 --dist loadscope \
		-o faulthandler_timeout=300 -o faulthandler_exit_on_timeout=true $(ARGS)

test-slow: $(call extra,dev)
	$(PYTHON) -m pytest -m slow $(ARGS)

# Minari needs NumPy 2, so it comes last, and only its own tests run again.
test-oldest: OLDEST := .venv-oldest/bin/python
test-oldest:
	python3 -m venv --clear .venv-oldest
	$(OLDEST) -m pip install --quiet --constraint .ci/oldest.txt --editable ".[examples,lz4,pyg,ray,sb3]" \
		hypothesis pettingzoo pytest pytest-xdist
	$(OLDEST) -m pytest --numprocesses auto --maxprocesses 4 --dist loadscope --ignore tests/bench $(ARGS)
	$(OLDEST) -m pip install --quiet --editable ".[minari]" $$(grep -o '^minari==[0-9.]*' .ci/oldest.txt)
	$(OLDEST) -m pytest tests/datasets "tests/test_docs.py::test_the_code_runs[minari.md]"

# Without the extra `dev`, whose TorchRL holds tensordict back.
test-newest: NEWEST := .venv-newest/bin/python
test-newest:
	python3 -m venv --clear .venv-newest
	$(NEWEST) -m pip install --quiet --editable ".[examples,lz4,minari,pyg,ray,sb3]" \
		hypothesis pettingzoo pytest pytest-xdist
	$(NEWEST) -m pytest --numprocesses auto --maxprocesses 4 --dist loadscope --ignore tests/bench $(ARGS)

test-install:
	bash .ci/install $(ARGS)

lint: $(call extra,dev)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

peers: $(call extra,bench)
	$(PYTHON) -m asv_bench.peers $(ARGS)

bench-compare: $(call extra,bench)
	$(PYTHON) -m asv_bench.compare --base "$(BASE)" --head "$(HEAD)" $(ARGS)

bench-dashboard: $(call extra,bench)
	$(PYTHON) -m asv_bench.dashboard $(ARGS)

bench-gpu: $(call extra,dev)
	$(PYTHON) -m asv_bench.gpu $(ARGS)

.venv/bin/python:
	@python3 -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rlstore needs Python 3.11 or later")'
	python3 -m venv .venv

.venv/.has-%: pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
