# Every target sets up what it needs in $(VENV). Needs only python3, a C compiler and make.
#
#   make build [ISA=avx2]           what has changed, in place; for one ISA and generic, or all
#   make demo [WAV=a.wav]           when someone speaks; a program's time on ONNX Runtime and here
#   make demo WAV="a.wav b.wav"     who sounds like whom, by a pretrained LSTM
#   make test [ARGS="-k stream"]    the test suite, on every core; with SLOW=1, the slow tests too
#   make test-emulated [ARGS=z14]   IBM Z, Arm and old x86 under QEMU; needs Debian
#   make lint                       formatting, style and types
#   make bench [ARGS="f32 int8"]    speed beside oneDNN, ONNX Runtime, OpenVINO and PyTorch

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

find = $(shell find $(1) -name build -prune -o -type f \( $(2) \) -print)
C_SOURCES := $(call find,include bench tests,-name '*.[ch]') $(call find,rnnprim,-name '*.h')
CYTHON_SOURCES := $(call find,rnnprim docs tests,-name '*.pyx' -o -name '*.px[di]')
BUILD_TOOLS := $(shell sed -n 's/^requires = \[\(.*\)\]/\1/p' pyproject.toml | tr -d ,)

ifdef ISA
export RNNPRIM_TARGETS := $(ISA)
endif

.PHONY: demo test test-emulated lint bench build clean

# It builds only the kernels that this CPU would choose. Two files or more are voices to compare.
demo: export RNNPRIM_TARGETS ?= native
demo: build $(VENV)/extra-demo $(VENV)/extra-onnxruntime
ifeq ($(word 2,$(WAV)),)
	$(BIN)/python docs/examples/voice_activity.py -o build/voice_activity.svg $(WAV)
else
	$(BIN)/python docs/examples/speaker.py $(WAV)
endif

# Each core has a process, so NumPy's and PyTorch's own threads would only spin.
test: build $(VENV)/extra-test
	OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 $(BIN)/pytest -n logical --maxprocesses 8 \
	    --dist worksteal $(if $(SLOW),,-m 'not slow') $(ARGS)

test-emulated: build $(VENV)/extra-test
	PYTHON=$(BIN)/python tests/emulation/run $(ARGS)

lint: $(VENV)/extra-test $(VENV)/extra-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/cython-lint $(CYTHON_SOURCES)
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)
	$(BIN)/mypy

bench: build $(VENV)/peers
	$(BIN)/python -m bench.compare $(or $(ARGS),f32)

build: $(VENV)/installed
	$(BIN)/python setup.py --quiet build_ext --inplace

clean:
	rm -rf build dist *.egg-info
	find rnnprim -name '*.so' -delete

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# The build tools stay in $(VENV), so that later builds need no pip.
$(VENV)/installed: pyproject.toml | $(VENV)/pyvenv.cfg
	$(INSTALL) $(BUILD_TOOLS)
	$(INSTALL) --no-build-isolation --editable .
	touch $@

# The name means the build above, which is already installed: pip adds only the extra's packages.
$(VENV)/extra-%: pyproject.toml | $(VENV)/installed
	$(INSTALL) 'rnnprim[$*]'
	touch $@

# OpenVINO's only other dependency sends telemetry. Without micromamba, the benchmark looks for
# oneDNN in $ONEDNN_LIB and on the system, and else runs without it.
$(VENV)/peers: $(VENV)/extra-bench
	$(INSTALL) --no-deps openvino==2026.5.1
	if command -v micromamba && [ ! -e $(VENV)/onednn ]; then \
	    micromamba create -q -y -p $(abspath $(VENV))/onednn -c conda-forge 'onednn=3.13.4=omp*'; \
	fi
	touch $@
