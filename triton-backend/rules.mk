# Builds the backend for Triton. The top Makefile includes this.

# The folder for Triton's --backend-directory.
TRITON_BACKENDS ?= $(TARGET)/triton-backends

.PHONY: triton-backend

triton-backend:
	cargo build --locked --release -p pillion-triton
	install -D -t $(TRITON_BACKENDS)/pillion $(TARGET)/release/libtriton_pillion.so
