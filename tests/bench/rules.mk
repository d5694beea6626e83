# Runs the benchmarks on the CPU. The top Makefile includes this.

# BASELINE names a commit for the case `baseline` to race against.
BASELINE_BUILD := $(if $(BASELINE),.cache/baseline/$(shell git rev-parse --short $(BASELINE))/target/release)
AGAINST_TRITON := $(if $(CASES),$(filter triton pipeline gateway --resume --quick,$(CASES)),all)

.PHONY: bench bench-build bench-inputs

bench: bench-build
	$(BASELINE_BUILD:%=PILLION_BASELINE=$(CURDIR)/%) PILLION=$(VENV)/bin/pillion \
		.venv/bin/python tests/bench/report/run.py $(CASES)

bench-build: bench-inputs setup $(if $(filter clients,$(CASES)),bench-clients) \
		$(BASELINE_BUILD:%=%/noop-rust)
	cargo build --locked --release -p pillion-bench

bench-inputs: .cache/fixtures/.made .cache/resnet/.made .cache/vad/.installed .cache/speech/.fetched \
	$(if $(AGAINST_TRITON),install-peers)

.cache/speech/.fetched: tests/bench/alone/fetch.py | .venv/.tests
	.venv/bin/python $< $(@D)
	touch $@

.cache/baseline/%/target/release/noop-rust: tests/bench/src/bin/noop-rust.rs
	mkdir -p .cache/baseline/$*
	git archive $* | tar --extract --directory .cache/baseline/$*
	install -D -m 644 $< .cache/baseline/$*/$<
	cd .cache/baseline/$* && cargo build --locked --release --target-dir target \
		-p pillion-daemon -p pillion-bench --bin pillion --bin noop-rust
