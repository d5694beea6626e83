# Tests with the real clients of other servers. The top Makefile includes this.

COMPAT := .cache/compat
# Installs with the pip of the peers' environment, so that these need none of their own.
INSTALL_PINNED = $(PEERS)/venv/bin/pip --python $(@D)/bin/python install --quiet --no-deps \
	--no-compile --disable-pip-version-check --root-user-action ignore -r $<

.PHONY: test-compat compat-inputs

compat-inputs: $(PEERS)/.triton $(IDENTITY_BACKEND) $(COMPAT)/amdinfer/.installed \
	$(COMPAT)/kserve/.installed $(PEERS)/.perf-analyzer

test-compat: setup debug-build test-inputs compat-inputs
	$(PEERS)/venv/bin/pytest tests/compat

# Its wheels end at Python 3.10.
$(COMPAT)/amdinfer/.installed: tests/compat/amdinfer-requirements.txt | $(PEERS)/.triton
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge python=3.10
	$(INSTALL_PINNED)
	touch $@

# It needs a newer gRPC than tritonclient allows.
$(COMPAT)/kserve/.installed: tests/compat/kserve-requirements.txt | $(PEERS)/.triton
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(INSTALL_PINNED)
	touch $@
