# Packs `make test-gpu` and `make bench-gpu` for a machine with no network and no Rust. The top
# Makefile includes this.

# That machine's Python, and its GPU's compute capability: 90 is an H100 or H200.
PACK_PYTHON ?= 3.12
PACK_ARCH ?= 90

PACK_SOURCE := tests/gpu-pack
SHRUNK := .cache/gpu-pack/onnxruntime-gpu-$(ONNXRUNTIME_VERSION)-py$(PACK_PYTHON)-sm$(PACK_ARCH).tar.xz
PACKED_CRATES := -p pillion-daemon -p pillion-python -p pillion-bench

.PHONY: pack-gpu

# The tests and the stand-ins are the debug build's, whatever the profile.
pack-gpu: $(SHRUNK) debug-build .cache/fixtures/.made
	$(if $(filter dev,$(PROFILE)),,cargo build --locked --profile $(PROFILE) $(PACKED_CRATES))
	.venv/bin/python $(PACK_SOURCE)/pack.py $(TARGET)/$(PROFILE:dev=debug) $< dist/gpu-pack

$(SHRUNK): $(PACK_SOURCE)/shrink_onnxruntime.py | .venv/.runtime
	mkdir -p $(@D)
	wheels=$$(mktemp -d) && trap 'rm -rf "$$wheels"' EXIT && \
	.venv/bin/pip download --quiet --disable-pip-version-check --no-deps --only-binary=:all: \
		--python-version $(PACK_PYTHON) --platform manylinux_2_28_x86_64 --dest "$$wheels" \
		onnxruntime-gpu==$(ONNXRUNTIME_VERSION) && \
	nice .venv/bin/python $< "$$wheels"/*.whl $(PACK_ARCH) $@
