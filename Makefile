PYTHON ?= python3
BIN := .venv/bin
# The cuda extra is added where there is an NVIDIA GPU.
CUDA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda)
NATIVE := $(wildcard src/densekit/_native/*/* tests/emulator/*.cpp tests/emulator/cuda/* benchmarks/*.cuh)
SANITIZED := tests/engines/test_cuda.py tests/engines/test_conformance.py tests/engines/test_gibbs.py \
	tests/engines/test_stages.py tests/engines/test_resident.py tests/engines/test_sweeps.py \
	tests/engines/test_spread.py tests/engines/test_tall.py tests/engines/test_wide.py -m gpu \
	-k "(guard_bands and tf32) or (test_spread and ragged) \
	or (every_option and softmax and chosen) or tall_batch \
	or (test_training and tf32-chosen) or (table_of_columns and tf32) or slices_end \
	or several_chunks or ragged_shapes_keep"

.PHONY: run test test-gpu sanitize lint format benchmark

run: .venv/installed
	$(BIN)/densekit train digits

test: .venv/installed-test
	$(BIN)/pytest -q -n auto --maxprocesses 8

test-gpu: .venv/installed-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m gpu --require-gpu
	@if command -v compute-sanitizer >/dev/null; then $(MAKE) sanitize; \
	else echo "compute-sanitizer is not installed, so only the guard bands were checked."; fi

sanitize: .venv/installed-test
	for tool in memcheck racecheck; do \
		compute-sanitizer --tool $$tool --error-exitcode 1 \
			$(BIN)/python -m pytest -q --require-gpu $(SANITIZED) || exit; \
	done

lint: .venv/installed-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/installed-lint
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(NATIVE)

benchmark: .venv/installed
	$(BIN)/python -m benchmarks

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# The install is editable, so only a change to the C++ needs it to be made again.
.venv/installed: pyproject.toml CMakeLists.txt $(wildcard src/densekit/_native/cpu/* src/densekit/_native/math/*) | $(BIN)/pip
	$(BIN)/pip install -q -e ".$(if $(CUDA),[cuda])"
	touch $@

# A group's packages, read from pyproject.toml so that the C++ is not built again.
.venv/installed-%: pyproject.toml .venv/installed
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["dependency-groups"]["$*"], sep="\n")' > $@.txt
	$(BIN)/pip install -q -r $@.txt
	touch $@
