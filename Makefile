MODEL ?= $(HEADRACE_MODEL)
# Through the environment, so that the shell takes a folder's name as it is.
export MODEL

BIN := .venv/bin
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(shell find backend/csrc -type f)

.PHONY: serve test test-full lint bench generated

serve: .venv/.serve-ready
	@exec $(BIN)/headrace serve $${MODEL:+"$$MODEL"} $(ARGS)

test: .venv/.dev-ready
	$(BIN)/pytest -m "not slow" $(ARGS)

test-full: .venv/.dev-ready
	$(BIN)/pytest $(ARGS)

lint: .venv/.dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev-ready
	$(BIN)/python -m benchmarks.versus_transformers $(ARGS)

generated: .venv/.dev-ready
	$(BIN)/python scripts/generate.py

.venv/.serve-ready: $(BUILD_INPUTS)
	@bash scripts/setup.sh embedded
	@touch $@

.venv/.dev-ready: $(BUILD_INPUTS)
	@bash scripts/setup.sh embedded,dev
	@touch $@ .venv/.serve-ready
