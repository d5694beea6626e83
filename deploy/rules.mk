# Installs and packs pillion, and tests how it is deployed. The top Makefile includes this.

# The `pillion` that `make install` installs.
PROGRAM ?= $(C_BUILD)/pillion
# The library that stands in for libonnxruntime.so, where that program finds it.
ORT_LIBRARY = $(abspath $(dir $(PROGRAM))../lib/pillion/libpillion_onnxruntime.so)
INSTALLED = $(DESTDIR)$(C_PREFIX)
PACKED := pillion-$(C_VERSION)-linux-$(shell uname -m)
# The Dockerfile's targets that `make dist` builds. `rocm` is left to be asked for, as its base takes
# several GB. IMAGE_FLAGS go to `docker build`, such as --build-arg=BASE=ubuntu:24.04.
IMAGES ?= cpu with-python client
IMAGE_NAME ?= pillion
IMAGE_SUFFIX_rocm := -rocm
IMAGE_SUFFIX_with-python := -python
IMAGE_SUFFIX_client := -client
DEPLOY_TOOLS := .cache/deploy
OLD_PYTHON := .cache/old-linux-python
TEST_DEPLOY := .venv/bin/pytest tests/deploy

.PHONY: build install dist packages images deploy-inputs test-deploy test-images bench-containers

build: $(PROGRAM) $(ORT_LIBRARY) c-library

install: build install-c
	install -D -T $(PROGRAM) '$(INSTALLED)/bin/pillion'
	install -D -t '$(INSTALLED)/lib/pillion' $(ORT_LIBRARY)
	umask 022 && $(PROGRAM) manual '$(INSTALLED)/share'
	install -D -m 644 -t '$(INSTALLED)/share/doc/pillion' LICENSE
	install -D -m 644 -t '$(INSTALLED)/lib/systemd/system' deploy/systemd/pillion.socket
	$(FILL_IN) deploy/systemd/pillion.service \
		| install -m 644 /dev/stdin '$(INSTALLED)/lib/systemd/system/pillion.service'
	install -D -m 644 deploy/systemd/pillion.sysusers '$(INSTALLED)/lib/sysusers.d/pillion.conf'

dist: packages images

# The tarball is for /usr/local. A line that names MAKE would run even under `make -n`.
packages: setup c-library $(C_SHARED_PACKED)
	rm -rf dist/*.whl dist/*.tar.gz $(TARGET)/packed
	$(MAKE_COMMAND) install PREFIX=/usr/local LIBDIR=/usr/local/lib DESTDIR=$(TARGET)/packed \
		PROGRAM=$(VENV)/bin/pillion C_SHARED=$(C_SHARED_PACKED)
	install -D -m 644 -t dist $(WHEELS)/*.whl
	mv $(TARGET)/packed/usr/local $(TARGET)/packed/$(PACKED)
	tar -czf dist/$(PACKED).tar.gz --owner=0 --group=0 -C $(TARGET)/packed $(PACKED)
ifeq ($(GLIBC),)
	@echo "These need this machine's glibc or a later one. With micromamba, they would need only 2.28."
endif

images: $(IMAGES:%=image-%)

image-%: packages
	@if docker buildx version >/dev/null 2>&1; then set -x; \
		docker build --target $* --build-arg DIST=prebuilt $(IMAGE_FLAGS) \
			$(foreach tag,latest $(C_VERSION),--tag $(IMAGE_NAME)$(IMAGE_SUFFIX_$*):$(tag)) .; \
	else echo 'The image $* is skipped, as there is no Docker with buildx.'; fi

$(C_BUILD)/pillion: $(call sources,daemon)
	cargo build --locked --release -p pillion-daemon
	install -D $(TARGET)/release/pillion $@

$(abspath $(TARGET))/lib/pillion/libpillion_onnxruntime.so: $(call sources,client-ort) \
		client-py/python/pillion/_ort/rules.json
	cargo build --locked --release -p pillion-onnxruntime
	install -D $(TARGET)/release/$(@F) $@

deploy-inputs: $(DEPLOY_TOOLS)/.installed $(OLD_PYTHON)/.installed .cache/c-api/old/.installed

test-deploy: packages .cache/fixtures/.made deploy-inputs
	$(TEST_DEPLOY)

# The builder's stage takes ten minutes, and the ROCm image 6 GB, so CI leaves them out.
test-images: packages .cache/fixtures/.made deploy-inputs
	$(TEST_DEPLOY)/large_images.py

bench-containers: packages .cache/fixtures/.made deploy-inputs
	PYTHONPATH=tests/deploy .venv/bin/python tests/bench/between_containers.py

# Later releases of Compose refuse this buildx, which does not know its own version.
$(DEPLOY_TOOLS)/.installed:
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge \
		cargo-deny=0.19.0 docker-buildx=0.34.1 docker-compose=2.39.2 etcd=3.4.16 \
		kubernetes-client=1.34.3 kubernetes-server=1.34.3
	touch $@

# A Python and a C++ library that run on the old glibc, as this machine's may not.
$(OLD_PYTHON)/.installed:
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge \
		python=3.11 pip libstdcxx
	touch $@
