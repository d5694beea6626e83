# What tests/python/test_c_api.py runs. The top Makefile includes this.

C_API := .cache/c-api

.PHONY: c-api-inputs

c-api-inputs: $(C_API)/new/.installed $(C_API)/old/.installed $(C_API)/sherpa/.installed \
	.cache/vad/.installed

# Only for its headers. The library is the one in .venv.
$(C_API)/new/.installed:
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge --no-deps \
		'onnxruntime-cpp=1.24.2=*_cpu'
	touch $@

# The oldest release whose sessions can be shared.
$(C_API)/old/.installed:
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge \
		'onnxruntime-cpp=1.15.1=*_cpu'
	touch $@

$(C_API)/sherpa/.installed: | .venv/.runtime
	$(PIP) --no-deps --target $(@D) sherpa-onnx==2.0.1 sherpa-onnx-core==2.0.1
	touch $@
