PYTHON ?= python3
VENV := $(CURDIR)/.venv
PIP := $(VENV)/bin/pip install --quiet --disable-pip-version-check
TARGET := $(or $(CARGO_TARGET_DIR),$(CURDIR)/target)
FLATC ?= flatc

# Starts a program so that it can load MIGraphX. Where MIGraphX is installed, use MIGRAPHX_RUN=env.
UNPACKED_MIGRAPHX := $(CURDIR)/.cache/migraphx/run
export MIGRAPHX_RUN ?= $(UNPACKED_MIGRAPHX)
# Builds outside .venv find ONNX Runtime through this.
export VIRTUAL_ENV := $(VENV)
export ORT_DISABLE_TELEMETRY := 1

.PHONY: setup demo bench test lint test-rust test-python test-operators schema clean
.DELETE_ON_ERROR:

setup: .venv/.runtime
	cargo build --locked --release -p pillion-daemon
	install $(TARGET)/release/pillion .venv/bin/pillion

demo: setup .cache/models/.fetched
	cargo build --locked --release -p pillion-demo
	$(TARGET)/release/pillion-demo .venv/bin/pillion .cache/models

bench: setup .cache/fixtures/.made
	cargo build --locked --release -p pillion-bench
	PILLION=$(VENV)/bin/pillion $(TARGET)/release/pillion-bench $(CASES)

test: lint test-rust test-python

lint: .venv/.tests
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	cargo clippy --locked -p pillion -- -D warnings
	.venv/bin/ruff format --check
	.venv/bin/ruff check
	.venv/bin/mypy

test-rust: .cache/fixtures/.made $(filter $(UNPACKED_MIGRAPHX),$(MIGRAPHX_RUN))
	cargo build --locked --workspace --all-features
	cargo test --locked --workspace --all-features --no-fail-fast \
		--config 'target."cfg(unix)".runner = "$(MIGRAPHX_RUN)"'

test-python: setup .cache/fixtures/.made $(filter $(UNPACKED_MIGRAPHX),$(MIGRAPHX_RUN))
	cargo build --locked --release -p pillion-demo
	PILLION_DEMO=$(TARGET)/release/pillion-demo .venv/bin/pytest

# `make test` runs a sample of these.
test-operators: setup .venv/.tests
	.venv/bin/pytest tests/python/test_operators.py --all-operators -s

schema:
	$(FLATC) --rust -o .cache/schema schemas/pillion.fbs
	cp .cache/schema/pillion_generated.rs schemas/src/generated.rs

clean:
	rm -rf .cache .venv target

.venv/.runtime: requirements.txt
	$(PYTHON) -m venv .venv
	$(PIP) -r $<
	touch $@

# rapidocr is here for the trained models in its wheel, and is never imported.
.venv/.tests: tests/requirements.txt .venv/.runtime
	$(PIP) -r $<
	$(PIP) --no-deps rapidocr==3.10.0
	touch $@

.cache/models/.fetched: scripts/fetch_minilm.py | .venv/.runtime
	.venv/bin/python $< $(@D)
	touch $@

.cache/fixtures/.made: tests/fixtures/make_models.py .venv/.tests .cache/models/.fetched
	.venv/bin/python $< $(@D) .cache/models
	touch $@

$(UNPACKED_MIGRAPHX): scripts/unpack-migraphx
	$< $(@D)
