# Installs and packs pillion, and tests how it is deployed. The top Makefile includes this.

# The `pillion` that `make install` installs.
PROGRAM ?= $(C_BUILD)/pillion
# The library that stands in for libonnxruntime.so, where that program finds it.
ORT_LIBRARY = $(abspath $(dir $(PROGRAM))../lib/pillion/libpillion_onnxruntime.so)
INSTALLED = $(DESTDIR)$(C_PREFIX)
PACKED := pillion-$(C_VERSION)-linux-$(shell uname -m)
DEPLOY_TOOLS := .cache/deploy
TEST_DEPLOY := .venv/bin/pytest tests/deploy

.PHONY: build install dist deploy-inputs test-deploy test-images bench-containers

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

# The tarball is for /usr/local. A line that names MAKE would run even under `make -n`.
dist: setup c-library
	rm -rf dist/*.whl dist/*.tar.gz $(TARGET)/packed
	$(MAKE_COMMAND) install PREFIX=/usr/local LIBDIR=/usr/local/lib DESTDIR=$(TARGET)/packed \
		PROGRAM=$(VENV)/bin/pillion
	install -D -m 644 -t dist $(WHEELS)/*.whl
	mv $(TARGET)/packed/usr/local $(TARGET)/packed/$(PACKED)
	tar -czf dist/$(PACKED).tar.gz --owner=0 --group=0 -C $(TARGET)/packed $(PACKED)

$(C_BUILD)/pillion: $(call sources,daemon)
	cargo build --locked --release -p pillion-daemon
	install -D $(TARGET)/release/pillion $@

$(abspath $(TARGET))/lib/pillion/libpillion_onnxruntime.so: $(call sources,client-ort) \
		client-py/python/pillion/_ort/rules.json
	cargo build --locked --release -p pillion-onnxruntime
	install -D $(TARGET)/release/$(@F) $@

deploy-inputs: $(DEPLOY_TOOLS)/.installed

test-deploy: dist .cache/fixtures/.made deploy-inputs
	$(TEST_DEPLOY)

# The builder's stage takes ten minutes, and the ROCm image 6 GB, so CI leaves them out.
test-images: dist .cache/fixtures/.made deploy-inputs
	$(TEST_DEPLOY)/large_images.py

bench-containers: dist .cache/fixtures/.made deploy-inputs
	PYTHONPATH=tests/deploy .venv/bin/python tests/bench/between_containers.py

# Later releases of Compose refuse this buildx, which does not know its own version.
$(DEPLOY_TOOLS)/.installed:
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge \
		cargo-deny=0.19.0 docker-buildx=0.34.1 docker-compose=2.39.2 etcd=3.4.16 \
		kubernetes-client=1.34.3 kubernetes-server=1.34.3
	touch $@
