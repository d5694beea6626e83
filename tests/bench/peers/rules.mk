# Installs Triton and its clients. The top Makefile includes this.

PEERS := .cache/peers
PEERS_SOURCE := tests/bench/peers
NOOP_BACKEND := $(PEERS)/backends/noop/libtriton_noop.so
IDENTITY_BACKEND := $(PEERS)/backends/identity/libtriton_identity.so

.PHONY: install-peers

install-peers: $(PEERS)/.installed

$(PEERS)/.installed: $(PEERS)/.triton $(PEERS)/.perf-analyzer $(NOOP_BACKEND) $(IDENTITY_BACKEND)
	touch $@

$(PEERS)/.triton: $(addprefix $(PEERS_SOURCE)/,install-triton requirements.txt)
	PYTHON='$(PYTHON)' $< $(@D)
	touch $@

$(PEERS)/.perf-analyzer: $(addprefix $(PEERS_SOURCE)/,install-perf-analyzer unpack-libc) $(PEERS)/.triton
	$< $(@D)
	touch $@

$(NOOP_BACKEND): $(PEERS_SOURCE)/noop_backend.c
$(IDENTITY_BACKEND): $(PEERS_SOURCE)/identity_backend.c
$(NOOP_BACKEND) $(IDENTITY_BACKEND): $(PEERS_SOURCE)/backend.h
	mkdir -p $(@D)
	$(CC) -std=c99 -O2 -Wall -Wextra -Werror -pedantic -shared -fPIC -o $@ $(filter %.c,$^)
