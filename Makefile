PYTHON ?= python3
VENV := $(CURDIR)/.venv
PIP := $(VENV)/bin/pip install --quiet --disable-pip-version-check
TARGET := $(or $(CARGO_TARGET_DIR),$(CURDIR)/target)
WHEELS := $(TARGET)/wheels
# The cargo profile of the wheels and of the pack for a GPU.
PROFILE = release
FLATC ?= flatc

# The wheels and the tarball run on this glibc or a later one: 2.28 is RHEL 8's. It comes from
# conda-forge. With `GLIBC=`, or with no micromamba, they need this machine's.
GLIBC ?= $(if $(shell command -v micromamba),2.28)
OLD_GLIBC := $(CURDIR)/.cache/glibc-$(GLIBC)
OLD_GLIBC_INSTALLED := $(if $(GLIBC),$(OLD_GLIBC)/.installed)
OLD_SYSROOT := $(OLD_GLIBC)/x86_64-conda-linux-gnu/sysroot
# This machine's unwinder, in libgcc, may itself need a newer glibc.
OLD_LIBGCC_VERSION := 13.4.0
OLD_LIBGCC := $(OLD_GLIBC)/lib/gcc/x86_64-conda-linux-gnu/$(OLD_LIBGCC_VERSION)
# Only the last link gets these, so all other builds share the compiled dependencies.
OLD_GLIBC_FLAGS := $(if $(GLIBC),--sysroot=$(OLD_SYSROOT) -B$(OLD_LIBGCC) -B$(OLD_SYSROOT)/usr/lib64 \
	-L$(OLD_LIBGCC) -L$(OLD_SYSROOT)/usr/lib64 -L$(OLD_SYSROOT)/lib64)
OLD_GLIBC_RUSTC := $(addprefix -Clink-arg=,$(OLD_GLIBC_FLAGS))
MATURIN = $(VENV)/bin/maturin build --profile $(PROFILE) --out $(WHEELS) \
	$(if $(GLIBC),--compatibility manylinux_$(subst .,_,$(GLIBC)))

# Starts a program so that it can load MIGraphX. Where MIGraphX is installed, use MIGRAPHX_RUN=env.
UNPACKED_MIGRAPHX := $(CURDIR)/.cache/migraphx/run
export MIGRAPHX_RUN ?= $(UNPACKED_MIGRAPHX)
# Builds outside .venv find ONNX Runtime through this.
export VIRTUAL_ENV := $(VENV)
export ORT_DISABLE_TELEMETRY := 1
# What a test prints must not depend on how long its loads take.
export PILLION_QUIET := 1

# `hip`, `cuda`, or nothing on a machine with no GPU.
GPU ?= $(if $(wildcard /dev/kfd),hip,$(if $(wildcard /dev/nvidiactl),cuda))
CONFORMANCE_hip := gpu_migraphx
CONFORMANCE_cuda := gpu_cuda
ONNXRUNTIME_VERSION := $(shell sed -n 's/^onnxruntime==//p' requirements.txt)
# The GPU wheel has the same files as the CPU one, so it cannot go in .venv.
CUDA_WHEELS := $(CURDIR)/.cache/onnxruntime-gpu
ifeq ($(GPU)$(ORT_DYLIB_PATH),cuda)
GPU_ENGINE := $(CUDA_WHEELS)/.installed
WITH_GPU_ENGINE := ORT_DYLIB_PATH=$(CUDA_WHEELS)/onnxruntime/capi/libonnxruntime.so.$(ONNXRUNTIME_VERSION)
# The peers' own sessions do not look for the `nvidia-*` wheels as the daemon does.
WITH_GPU_PEERS := PYTHONPATH=$(CUDA_WHEELS) \
	LD_LIBRARY_PATH=$(CUDA_WHEELS)/nvidia/cu13/lib:$(CUDA_WHEELS)/nvidia/cudnn/lib$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}
endif
ON_GPU := PILLION_TEST_GPU=$(GPU) $(WITH_GPU_ENGINE)

# For an AMD GPU, name a Python that has PyTorch for ROCm.
INSTALLED_TORCH := $(CURDIR)/.cache/torch/bin/python
export TORCH_PYTHON ?= $(INSTALLED_TORCH)
TORCH := $(if $(filter $(INSTALLED_TORCH),$(TORCH_PYTHON)),.cache/torch/.installed)
# With any other packages or features, cargo would build some dependencies again.
EVERYTHING := --locked --workspace --all-features
TEST_RUST := cargo test $(EVERYTHING) --no-fail-fast \
	--config 'target."cfg(unix)".runner = "$(MIGRAPHX_RUN)"'
TEST_INSTALL := tests/python/test_install.py
TEST_TORCH := .venv/bin/pytest tests/python/test_torch_example.py

.PHONY: setup demo docs top-picture check test lint lint-rust lint-rest schema clean
.PHONY: test-rust test-python test-install test-crates test-operators
.PHONY: debug-build test-inputs test-dali test-exports test-torch test-rocm test-gpu bench-gpu soak
.DELETE_ON_ERROR:

# Builds the wheels of the client and the daemon, and installs them in .venv. maturin and cargo
# configure PyO3 differently, so in one folder each would build it again after the other.
setup: .venv/.runtime $(OLD_GLIBC_INSTALLED)
	rm -rf $(WHEELS)
	$(MATURIN) --target-dir $(TARGET)/python -- $(OLD_GLIBC_RUSTC)
	cd daemon && $(MATURIN) -- $(OLD_GLIBC_RUSTC)
	$(VENV)/bin/python daemon/packaging/wheel_backend.py $(WHEELS)/pillion_daemon-*.whl $(PROFILE) \
		$(OLD_GLIBC_RUSTC)
	$(PIP) --force-reinstall --no-deps $(WHEELS)/*.whl

# It measures no speed, so it does not wait for an optimised build.
demo: .venv/.runtime .cache/models/.fetched $(GPU_ENGINE)
	cargo build --locked -p pillion-daemon -p pillion-demo
	$(WITH_GPU_ENGINE) $(TARGET)/debug/pillion-demo $(TARGET)/debug/pillion .cache/models
	@echo 'This build is not optimised. `make bench` measures a release build.'

docs: .venv/.tests
	.venv/bin/mkdocs build

# Draws the README's picture again.
top-picture: setup .cache/models/.fetched .cache/resnet/.made
	.venv/bin/python scripts/draw_top.py .venv/bin/pillion .cache/models/minilm.onnx \
		.cache/resnet/resnet18.onnx docs/top.svg

SOAK_SECONDS ?= 600
soak: setup .cache/fixtures/.made
	PILLION=$(VENV)/bin/pillion PILLION_SOAK_SECONDS=$(SOAK_SECONDS) \
		cargo test --locked -p pillion-suite --test soak -- --nocapture

SUITES := test-rust test-python test-install test-c test-compat test-deploy
# Their wheels then share most dependencies with the debug build.
test $(SUITES) test-crates test-operators: PROFILE = dev

test: lint $(SUITES)

check: lint debug-build test-inputs
	$(TEST_RUST) --lib --test suite

lint: lint-rust lint-rest

lint-rust:
	cargo fmt --all --check
	cargo clippy $(EVERYTHING) --all-targets -- -D warnings
	cargo clippy --locked -p pillion -- -D warnings

lint-rest: .venv/.tests .cache/deploy/.installed
	.cache/deploy/bin/cargo-deny --locked --all-features check licenses sources
	.venv/bin/ruff format --check
	.venv/bin/ruff check
	.venv/bin/mypy

# The stand-ins and the tests.
debug-build:
	cargo build $(EVERYTHING) --all-targets

test-inputs: .cache/fixtures/.made .cache/vad/.installed $(filter $(UNPACKED_MIGRAPHX),$(MIGRAPHX_RUN))

test-rust: setup debug-build test-inputs
	$(TEST_RUST)

test-python: setup debug-build test-inputs c-api-inputs
	PILLION_DEMO=$(TARGET)/debug/pillion-demo .venv/bin/pytest --ignore $(TEST_INSTALL)

test-install: setup .cache/fixtures/.made
	.venv/bin/pytest $(TEST_INSTALL)

# `make test-install` builds the packaged crates together. Each alone has fewer features.
test-crates: setup .venv/.tests
	.venv/bin/pytest $(TEST_INSTALL) -k cargo_package --each-crate

# `make test` runs a sample of these.
test-operators: setup debug-build .cache/fixtures/.made
	.venv/bin/pytest tests/python/test_operators.py tests/python/test_row_proof.py --all-operators -s

# These three take several GB, so CI leaves them out.
test-dali: setup .cache/fixtures/.made .cache/resnet/.made .cache/dali/.installed
	.venv/bin/pytest tests/python/test_pipeline_examples.py -k dali

test-exports: setup debug-build .cache/fixtures/.made .cache/exports/.made
	.venv/bin/pytest tests/python/test_row_proof.py -k exporters

test-torch: setup .cache/fixtures/.made $(TORCH)
	$(TEST_TORCH)

# The real MIGraphX's `gpu` target over the stand-in for HIP. It takes 5 GB, so CI leaves it out.
test-rocm: .cache/fixtures/.made .cache/migraphx-gpu/run
	cargo build $(EVERYTHING)
	cargo test --locked -p pillion-suite --test rocm -- --ignored

ifeq ($(GPU),)
test-gpu bench-gpu:
	@echo "$@: skipped, as there is no /dev/kfd or /dev/nvidiactl; GPU=hip or GPU=cuda overrides"
else ifeq ($(CONFORMANCE_$(GPU)),)
test-gpu bench-gpu:
	$(error GPU must be hip or cuda, not "$(GPU)")
else
test-gpu: setup debug-build .cache/fixtures/.made $(GPU_ENGINE) $(TORCH)
	$(ON_GPU) cargo test $(EVERYTHING) --no-fail-fast \
		--test conformance --test gpu -- $(CONFORMANCE_$(GPU)) any_gpu
	PILLION_TEST_GPU=$(GPU) $(TEST_TORCH)

bench-gpu: setup .cache/gpu-models/.made $(GPU_ENGINE)
	cargo build --locked --release -p pillion-bench
	$(ON_GPU) $(WITH_GPU_PEERS) PILLION=$(VENV)/bin/pillion \
		$(TARGET)/release/pillion-bench gpu .cache/gpu-models $(CASES)
endif

include client-c/rules.mk
include deploy/rules.mk
include tests/bench/peers/rules.mk
include tests/bench/rules.mk
include tests/c-api/rules.mk
include tests/compat/rules.mk
include tests/fuzz/rules.mk
include tests/gpu-pack/rules.mk
include triton-backend/rules.mk

# A file that stays the same keeps its time, so that nothing is built again.
schema:
	$(FLATC) --rust -o .cache/schema schemas/pillion.fbs
	install -C -m 644 .cache/schema/pillion_generated.rs schemas/src/generated.rs

clean:
	rm -rf .cache .venv dist target

.venv/.runtime: requirements.txt
	$(PYTHON) -m venv .venv
	$(PIP) -r $<
	touch $@

.venv/.tests: tests/requirements.txt .venv/.runtime
	$(PIP) -r $<
	touch $@

$(OLD_GLIBC)/.installed:
	micromamba create --yes --quiet --prefix $(@D) --channel conda-forge --no-deps \
		sysroot_linux-64=$(GLIBC) libgcc-devel_linux-64=$(OLD_LIBGCC_VERSION)
	touch $@

.cache/models/.fetched: scripts/fetch_minilm.py | .venv/.runtime
	.venv/bin/python $< $(@D)
	touch $@

# Only for the model in its wheel.
.cache/vad/.installed: | .venv/.runtime
	$(PIP) --no-deps --target $(@D) silero-vad==6.3
	touch $@

.cache/fixtures/.made: tests/fixtures/make_models.py .venv/.tests .cache/models/.fetched
	.venv/bin/python $< $(@D) .cache/models
	touch $@

.cache/gpu-models/.made: $(addprefix tests/bench/gpu/,write_models.py networks.py) .venv/.tests \
		.cache/models/.fetched
	.venv/bin/python $< $(@D) .cache/models/minilm.onnx
	touch $@

$(UNPACKED_MIGRAPHX): scripts/unpack-migraphx
	$< $(@D)

.cache/migraphx-gpu/run: scripts/unpack-migraphx
	$< --gpu $(@D)

.cache/dali/.installed:
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge \
		python=3.11 numpy nvidia-dali-python=1.53.0
	touch $@

.cache/exports/.made: tests/fixtures/export_models.py $(TORCH)
	$(TORCH_PYTHON) -m pip install --quiet transformers==5.27.1 onnxscript==0.7.2
	$(TORCH_PYTHON) -m pip install --quiet --no-deps magika==1.0.3 nudenet==3.4.2
	$(TORCH_PYTHON) -I $< $(@D)
	touch $@

.cache/torch/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check numpy torch==2.15.0
	touch $@

$(CUDA_WHEELS)/.installed: requirements.txt | .venv/.runtime
	rm -rf $(@D)
	$(PIP) --no-warn-conflicts --target $(@D) 'onnxruntime-gpu[cuda,cudnn]==$(ONNXRUNTIME_VERSION)'
	touch $@
