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

# The extra that suits the first NVIDIA GPU, if there is one. CUDA 13 needs driver 580 and
# compute capability 7.5. `make demo CUDA=` installs for the CPU alone.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, 'NR == 1 && $$1 + 0 > 0 { print (($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cuda13" : "cuda12") }')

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
