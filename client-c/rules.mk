# Builds, installs and tests the C library. The top Makefile includes this.

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
OBJCOPY ?= objcopy

C_BUILD := $(TARGET)/c
C_VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
SONAME := libpillion.so.0
# What `make install` installs, and what `make dist` packs in its place.
C_SHARED = $(C_BUILD)/$(SONAME)
C_SHARED_PACKED := $(C_BUILD)/glibc-$(GLIBC)/$(SONAME)
C_HEADERS := client-c/include/pillion.h client-c/include/pillion.hpp
C_WARNINGS := -Wall -Wextra -Werror -pedantic
CBINDGEN_VERSION := 0.29.4
BUILT_CBINDGEN := .cache/cbindgen/bin/cbindgen
CBINDGEN ?= $(BUILT_CBINDGEN)
# Keeps libpillion under 1 MiB. Cargo.toml cannot say this, as the daemon has these crates too.
opt_level = $(foreach crate,$(2),--config 'profile.release.package.$(crate).opt-level="$(1)"')
FOR_SIZE := $(call opt_level,s,flatbuffers pillion pillion-memory pillion-protocol) \
	$(call opt_level,z,cudarc libloading pillion-hip-sys)

# Make, not cargo, decides what is stale, so `sudo make install` after `make build` needs no Rust.
sources = Cargo.toml Cargo.lock $(shell find $(1) memory schemas sys client-rs -type f)
C_PREFIX = $(abspath $(PREFIX))
C_LIBDIR = $(abspath $(LIBDIR))
FILL_IN = sed -e 's|@PREFIX@|$(C_PREFIX)|' -e 's|@LIBDIR@|$(C_LIBDIR)|' \
	-e 's|@VERSION@|$(C_VERSION)|' -e 's|@SONAME@|$(SONAME)|' \
	-e "s|@LIB_TO_INCLUDE@|$$(realpath -ms --relative-to=$(C_LIBDIR) $(C_PREFIX)/include)|"

.PHONY: c-library install-c header test-c bench-clients

c-library: $(C_SHARED) $(C_BUILD)/libpillion.a

install-c: c-library
	install -D -m 644 -t '$(DESTDIR)$(C_PREFIX)/include' $(C_HEADERS)
	install -D -t '$(DESTDIR)$(C_LIBDIR)' $(C_SHARED)
	install -m 644 $(C_BUILD)/libpillion.a '$(DESTDIR)$(C_LIBDIR)'
	ln -sf $(SONAME) '$(DESTDIR)$(C_LIBDIR)/libpillion.so'
	for file in pkgconfig/pillion.pc cmake/pillion/pillion-config.cmake \
		cmake/pillion/pillion-config-version.cmake; do \
		$(FILL_IN) client-c/packaging/$${file##*/} \
			| install -D -m 644 /dev/stdin '$(DESTDIR)$(C_LIBDIR)'/$$file || exit; \
	done

# cbindgen can put a type's name before its values, but no shorter prefix.
header: $(filter $(BUILT_CBINDGEN),$(CBINDGEN))
	$(CBINDGEN) --quiet --config client-c/cbindgen.toml client-c/src/lib.rs \
		--output $(C_BUILD)/pillion.h
	sed -i -E 's/^    ([A-Z0-9_]+ = [0-9]+,)$$/    PILLION_\1/' $(C_BUILD)/pillion.h
	install -C -m 644 $(C_BUILD)/pillion.h client-c/include/pillion.h

# The tests see only what is installed, in a folder outside the checkout. A line that
# names MAKE would run even under `make -n`.
test-c: setup debug-build c-library .cache/fixtures/.made .cache/resnet/.made
	prefix=$$(mktemp -d) && trap 'rm -rf "$$prefix"' EXIT && \
	$(MAKE_COMMAND) install PREFIX="$$prefix" LIBDIR="$$prefix/lib" DESTDIR= \
		PROGRAM=$(VENV)/bin/pillion && \
	PILLION_PREFIX="$$prefix" PILLION="$$prefix/bin/pillion" \
		cargo test $(EVERYTHING) --test c -- --ignored

bench-clients: $(C_BUILD)/noop-c $(C_BUILD)/noop-cpp

# One object in which only pillion_* is global, so that it links beside any other Rust library.
$(C_BUILD)/pillion.o: $(call sources,client-c/src client-c/Cargo.toml) client-c/include/pillion.h
	cargo build --locked --release -p pillion-c $(FOR_SIZE)
	mkdir -p $(@D)
	$(LD) -r --gc-sections --force-group-allocation --strip-debug -o $@ \
		$$(sed -nE 's/^[a-z].*[ *](pillion_[a-z_]+)\(.*/--require-defined=\1/p' client-c/include/pillion.h) \
		$(TARGET)/release/libpillion_c.a
	$(OBJCOPY) --wildcard --keep-global-symbol='pillion_*' --remove-section='.llvm*' $@

$(C_BUILD)/libpillion.a: $(C_BUILD)/pillion.o
	rm -f $@
	$(AR) rcsD $@ $<

# nodelete: a GPU's driver may call back into the library after dlclose.
LINK_SHARED = -shared -o $@ $< $(LDFLAGS) -Wl,-soname,$(SONAME),--gc-sections,--as-needed \
	-Wl,--version-script=client-c/packaging/exports.map,-z,defs,-z,relro,-z,now,-z,nodelete \
	-lpthread -ldl

$(C_BUILD)/$(SONAME): $(C_BUILD)/pillion.o client-c/packaging/exports.map
	$(CC) $(LINK_SHARED)

$(C_SHARED_PACKED): $(C_BUILD)/pillion.o client-c/packaging/exports.map $(OLD_GLIBC_INSTALLED)
	mkdir -p $(@D)
	$(CC) $(OLD_GLIBC_FLAGS) $(LINK_SHARED)

$(C_BUILD)/noop-c: tests/bench/clients/noop.c $(C_HEADERS) $(C_BUILD)/$(SONAME)
	$(CC) -std=c99 -O2 $(C_WARNINGS) -Iclient-c/include -o $@ $< $(lastword $^) -Wl,-rpath,'$$ORIGIN'

$(C_BUILD)/noop-cpp: tests/bench/clients/noop.cpp $(C_HEADERS) $(C_BUILD)/$(SONAME)
	$(CXX) -std=c++17 -O2 $(C_WARNINGS) -Iclient-c/include -o $@ $< $(lastword $^) -Wl,-rpath,'$$ORIGIN'

$(BUILT_CBINDGEN):
	cargo install --quiet --locked --debug --root .cache/cbindgen cbindgen@$(CBINDGEN_VERSION)

.cache/resnet/.made: scripts/make_resnet.py .venv/.tests
	.venv/bin/python $< $(@D)
	touch $@
