PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

ARM := .venv-arm
OLDEST := .venv-oldest
TORCH_FACING := tests/torch_integration tests/npu tests/releases tests/runtime/test_tensor_readers.py \
	tests/gradients/test_joining.py tests/export/test_export.py tests/triton tests/frontend/test_hidden_arguments.py tests/ops/test_aten.py

.PHONY: demo test test-slow test-oldest test-arm test-gpu lint bench bench-distributed bench-gpu fuzz opinfo

demo: $(INSTALLED)
	$(BIN)/python examples/softmax.py
	$(BIN)/python examples/calling_styles.py

test: $(INSTALLED)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow"
	$(BIN)/python -m pytest -q -n 2 --dist worksteal --triton

test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/python -m pytest -q -n 2 --dist worksteal $(TORCH_FACING)
	$(OLDEST)/bin/python -m pytest -q --triton tests/triton/test_fuzzed.py

test-arm: $(ARM)/bin/python
	$(ARM)/bin/python -m pytest -q tests/backends/test_arm_jit.py $(ARGS)

test-gpu: $(INSTALLED)
	$(BIN)/python -m pytest -q -rs -m gpu tests/gpu

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

bench-distributed: $(INSTALLED)
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m benchmarks.distributed $(ARGS)

bench-gpu: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu $(ARGS)

fuzz: $(INSTALLED)
	$(BIN)/python -m tests.fuzz.programs $(ARGS)

opinfo: $(INSTALLED)
	$(BIN)/python tools/opinfo.py --samples 20 $(if $(ARGS),,--min-pass 0.8) $(ARGS)
	$(BIN)/python tools/opinfo.py --samples 20 --gradients $(if $(ARGS),,--min-pass 0.8) $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@

$(ARM)/bin/python: tools/make_arm_python.sh constraints.txt | $(INSTALLED)
	tools/make_arm_python.sh $(ARM) $(BIN)/python

$(OLDEST)/.installed: pyproject.toml constraints-oldest.txt
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --no-compile --constraint constraints-oldest.txt --editable ".[dev]"
	touch $@
