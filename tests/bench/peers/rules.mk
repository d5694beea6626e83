# Installs the servers that `make bench` compares pillion with. The top Makefile includes this.

PEERS := .cache/peers
PEERS_SOURCE := tests/bench/peers
NOOP_BACKEND := $(PEERS)/backends/noop/libtriton_noop.so

.PHONY: bench-peers

bench-peers: $(PEERS)/.installed

$(PEERS)/.installed: $(PEERS)/.downloaded $(NOOP_BACKEND)
	touch $@

$(PEERS)/.downloaded: $(addprefix $(PEERS_SOURCE)/,install unpack-libc requirements.txt)
	PYTHON='$(PYTHON)' $< $(@D)
	touch $@

$(NOOP_BACKEND): $(PEERS_SOURCE)/noop_backend.c
	mkdir -p $(@D)
	$(CC) -std=c99 -O2 -Wall -Wextra -Werror -pedantic -shared -fPIC -o $@ $<
