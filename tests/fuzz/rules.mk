# Runs the fuzzers. The top Makefile includes this. The corpus grows in target/fuzz/corpus.

FUZZ_SECONDS ?= 600
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard tests/fuzz/targets/*.rs)))
FUZZ_TOOLCHAIN ?= nightly

FUZZ_BUILD := $(TARGET)/fuzz
CARGO_FUZZ := $(TARGET)/cargo-fuzz/bin/cargo-fuzz
FUZZ_RUNS := $(addprefix fuzz-,$(FUZZ_TARGETS))

.PHONY: fuzz lint-fuzz $(FUZZ_RUNS)

fuzz: $(FUZZ_RUNS)

# A fuzzer writes its own seeds into the corpus as it starts.
$(FUZZ_RUNS): fuzz-%: $(CARGO_FUZZ) tests/fuzz/Cargo.lock .cache/fixtures/.made
	mkdir -p $(FUZZ_BUILD)/corpus/$*
	PILLION_FUZZ_CORPUS=$(FUZZ_BUILD)/corpus/$* rustup run $(FUZZ_TOOLCHAIN) $(CARGO_FUZZ) run \
		--fuzz-dir tests/fuzz --target-dir $(FUZZ_BUILD) --codegen-units 16 \
		$* $(FUZZ_BUILD)/corpus/$* -- -max_total_time=$(FUZZ_SECONDS) -timeout=60 -print_final_stats=1

lint-rust: lint-fuzz

lint-fuzz:
	rustfmt --check --edition 2024 tests/fuzz/targets/*.rs

# So that the fuzzers get the versions that the product is built with.
tests/fuzz/Cargo.lock: Cargo.lock
	cp $< $@

$(CARGO_FUZZ):
	cargo install --quiet --locked --debug --root $(TARGET)/cargo-fuzz cargo-fuzz@0.13.2
