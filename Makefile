PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
MILVUS = $(VENV)/milvus-lite
STANDALONE = $(VENV)/milvus-standalone
# Most tests keep only one core busy, so they run in two processes of one thread each.
# The many processes that they start share the compiled modules.
PYTEST = PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-slow test-training lint docs reference gpu-report

demo: $(VENV)/.installed
	$(BIN)/kspd demo

test: $(VENV)/.installed $(MILVUS)/.installed
	$(PYTEST)

test-slow: $(VENV)/.installed $(MILVUS)/.installed $(STANDALONE)/.installed
	$(PYTEST) -m slow

test-training: $(VENV)/.installed
	$(PYTEST) tests/training tests/release/test_growth.py
	$(BIN)/pytest -m slow tests/training/test_versions.py

# It installs nothing. It takes this project's environment if there is one, and otherwise the one that is active.
gpu-report:
	@$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_report $(OPTIONS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed
	$(BIN)/mkdocs build --strict

reference: $(VENV)/.installed
	$(BIN)/python -m tests.manual.reference

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# The tests' Milvus server has an environment of its own, since its faiss-cpu would overwrite our faiss-gpu.
$(MILVUS)/.installed:
	$(PYTHON) -m venv $(MILVUS)
	$(MILVUS)/bin/pip install --quiet 'milvus-lite>=3.2.2' pymilvus
	touch $@

# Its makers ship the real server in this wheel, for Linux on x86-64. Elsewhere its tests are skipped.
$(STANDALONE)/.installed:
	$(PYTHON) -m venv $(STANDALONE)
	$(STANDALONE)/bin/pip install --quiet "milvus==2.3.5; sys_platform == 'linux' and platform_machine == 'x86_64'"
	touch $@
