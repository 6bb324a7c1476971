# Each target installs what it needs into $(VENV), which it creates on first use.
#
#   make demo ARGS="--text book.txt"
#   make test PYTHON=python3.12
#   make benchmark ARGS="rnn --case ptb-large"

PYTHON ?= python3
VENV ?= .venv
ARGS ?=

RUN := $(VENV)/bin/python
COMMA := ,

# The extra that suits the first NVIDIA GPU, by JAX's installation page: CUDA 13 needs driver 580
# and compute capability 7.5, and CUDA 12 needs 525 and 5.2. A driver that is too old to report the
# capability is older than that. `make demo CUDA=` installs for the CPU alone.
GPU = nvidia-smi --id=0 --format=csv,noheader --query-gpu
ifeq ($(origin CUDA), undefined)
CUDA := $(shell { $(GPU)=driver_version,compute_cap || $(GPU)=driver_version; } 2>/dev/null | awk -F ', *' ' \
	$$1 + 0 == 0 { next } \
	$$1 + 0 >= 580 && $$2 + 0 >= 7.5 { print "cuda13"; exit } \
	$$1 + 0 >= 525 && $$2 + 0 >= 5.2 { print "cuda12"; exit } \
	{ print "Installing for the CPU: JAX needs NVIDIA driver 525 and compute capability 5.2 or newer, " \
		"and this GPU has driver " $$1 ($$2 ? " and capability " $$2 : "") "." | "cat >&2"; exit }')
endif

.PHONY: demo test benchmark lint clean
.PRECIOUS: $(VENV)/installed-%

demo: $(VENV)/installed-examples
	$(RUN) -m examples.train_language_model $(ARGS)

test: $(VENV)/installed-test
	@command -v g++ >/dev/null || echo "No g++ was found, so generated kernels are tested only on a GPU."
	$(RUN) -m pytest --numprocesses auto --maxprocesses 8 $(ARGS)

# The full-size cases are made for a GPU; without one, run those sized for a CPU.
benchmark: $(VENV)/installed-examples
	$(RUN) -m examples.benchmarks $(or $(ARGS),$(if $(CUDA),update step rnn --jobs 8,step rnn --case cpu))

lint: $(VENV)/installed-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

clean:
	rm -rf $(VENV) .mypy_cache .pytest_cache .ruff_cache

$(VENV)/installed-%: pyproject.toml | $(VENV)/bin/pip
	$(RUN) -m pip install --disable-pip-version-check --quiet --editable ".[$*$(if $(CUDA),$(COMMA)$(CUDA))]"
	@touch $@

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or newer is needed. Name one: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
