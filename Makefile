PYTHON ?= python3
BACKENDS ?= jax torch tensorflow
# Each has its pins in tests/versions, and an interpreter: a version or a path.
SETS := oldest middle newest
PYTHON_oldest ?= 3.11
PYTHON_middle ?= 3.12
PYTHON_newest ?= 3.13
# Each is laid over the Keras of .venv.
OTHER_KERAS := 3.11.3 3.12.4 3.14.1 3.15.1
RELEASES := 3.10.0 $(foreach n,0 1 2 3,3.11.$n) $(foreach n,0 1 2 3 4,3.12.$n) \
	3.13.0 3.13.1 3.13.2 3.14.0 3.14.1 3.15.0 3.15.1 3.16.0
TORCH := torch==2.13.0
TORCH_CPU_INDEX := https://download.pytorch.org/whl/cpu

BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
VENV := .venv
PYTEST = OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest -q -n auto --dist worksteal $(SLOW)
FOREIGN := $(filter-out tensorflow,$(BACKENDS))
# The backends for an older Keras in .venv. JAX takes twice as long as PyTorch.
ON_OLDER := $(or $(lastword $(FOREIGN)),$(BACKENDS))
# The backends for a set. Only JAX is tied to the TensorFlow beside it.
ON_SETS := $(or $(firstword $(FOREIGN)),$(BACKENDS))
# The slowest of the core tests. DEEP=yes runs them.
CORE = core$(if $(DEEP),, and not process)
HEAVY = $(if $(DEEP),,sequences export fixes/test_annotations.py random/test_randomness.py)
CORE_TESTS = $(PYTEST) -m '$(CORE)' --ignore tests/conformance $(HEAVY:%=--ignore tests/%)
KERAS_TARGETS := $(OTHER_KERAS:%=test-keras-%) test-keras-nightly
KERAS_3_15 := $(CURDIR)/.venv/keras-3.15.1
export TF_CPP_MIN_LOG_LEVEL ?= 2
# Without cached bytecode, each new interpreter compiles the frameworks again.
unexport PYTHONDONTWRITEBYTECODE

# $(call each,backends,command) stops at the first backend on which it fails.
each = $(if $(1),,$(error `make $@` needs a backend that BACKENDS="$(BACKENDS)" lacks)) \
	for backend in $(1); do \
	echo "== $@ on $$backend"; BACKENDS='$(1)' KERAS_BACKEND=$$backend $(2) || exit 1; done

.PHONY: demo test test-suite test-third-party test-keras-slice test-all
.PHONY: $(SETS:%=test-%) $(KERAS_TARGETS) .venv/keras-nightly/ready
.PHONY: check test-gpu keras-tests lint bench docs
.PHONY: test-replay-slice replay
.NOTPARALLEL:

demo: .venv/ready
	@$(call each,$(FOREIGN),$(BIN)/python examples/demo.py)

check: lint
	@$(call each,$(ON_OLDER),$(CORE_TESTS))

test: test-suite test-oldest test-third-party test-keras-slice test-replay-slice

# The slow tests run once on each backend, with the newest releases.
test-all:
	$(MAKE) test-suite SLOW=--slow
	$(MAKE) test-third-party test-keras-slice
	$(MAKE) $(SETS:%=test-%) $(OTHER_KERAS:%=test-keras-%) DEEP=yes
	$(if $(FOREIGN),$(MAKE) replay)

test-suite: .venv/ready
	@$(call each,$(BACKENDS),$(PYTEST))

# DEEP=yes adds the subpackages that depend most on the insides of TensorFlow.
$(SETS:%=test-%): VENV = .venv/$*
$(SETS:%=test-%): test-%: .venv/%/ready
	$(if $(filter torch,$(ON_SETS)),$(call install_torch,$(VENV)))
	@$(call each,$(ON_SETS),$(CORE_TESTS))
	$(if $(DEEP),@$(call each,$(ON_SETS),$(PYTEST) -m 'not core' tests/datasets tests/optimizer))

$(KERAS_TARGETS): test-keras-%: .venv/keras-%/ready
	@export PYTHONPATH=$(CURDIR)/$(<D); $(call each,$(ON_OLDER),$(CORE_TESTS))

test-third-party: .venv/keras-3.15.1/ready .venv/third-party/ready
	@export PYTHONPATH=$(KERAS_3_15):$(CURDIR)/.venv/third-party; \
		$(call each,$(ON_OLDER),$(PYTEST) tests/third_party)

SUITE := OMP_NUM_THREADS=1 PYTHONPATH=$(KERAS_3_15) $(BIN)/python tools/keras_suite.py

test-keras-slice: .venv/keras-3.15.1/ready
	@$(call each,$(ON_OLDER),$(SUITE) --name slice --workers 0 \
		layers/layer_test.py random/seed_generator_test.py)

RUN_REPLAY := OMP_NUM_THREADS=1 $(BIN)/python -m tests.conformance.replay

test-replay-slice: .venv/keras-3.15.1/ready
	@$(if $(FOREIGN),$(call each,$(FOREIGN),PYTHONPATH=$(KERAS_3_15) $(RUN_REPLAY) --slice),\
		echo "== $@ is for JAX and PyTorch only")

# Only Keras 3.15.1 ships its tests. Their calls are replayed on the newest release.
replay: .venv/keras-3.15.1/ready
	@$(call each,$(lastword $(FOREIGN)),PYTHONPATH=$(KERAS_3_15) $(RUN_REPLAY) --record)
	@$(call each,$(FOREIGN),$(RUN_REPLAY) $(REPLAY))

# In your own environment, since .venv has CPU builds. Each test gets a new process,
# because a framework that has taken a GPU does not give it back.
ON_GPU := XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTHON) -m pytest -q
test-gpu:
	@$(call each,$(BACKENDS),bash -o pipefail -c \
		"$(ON_GPU) --collect-only tests/gpu | grep :: | xargs -n 1 env $(ON_GPU)")

keras-tests: .venv/keras-3.15.1/ready
	@$(call each,$(or $(FOREIGN),$(BACKENDS)),$(SUITE))

fingerprints: $(RELEASES:%=.venv/keras-%/ready)
	$(BIN)/python tools/fingerprints.py $(^D)

lint: .venv/ready docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Open build/site/index.html. A broken link fails the build.
docs: .venv/docs/ready
	.venv/docs/bin/python tools/site_pages.py
	.venv/docs/bin/zensical build --clean --strict --config-file build/site.yml

# For a part: make bench ONLY="recipes RandomHue"
bench: .venv/bench/ready
	PYTHONPATH=$(CURDIR):$(CURDIR)/.venv/bench $(BIN)/python benchmarks/run.py $(ONLY)

# PyPI's torch for Linux needs several GB of CUDA, so take the CPU build: from
# a folder of wheels if pip is set up with one, or else from PyTorch's index.
define install_torch
	$(BIN)/pip --python $(1) install --quiet --no-deps --no-index $(TORCH) 2>/dev/null || \
		$(BIN)/pip --python $(1) install --quiet --no-deps --index-url $(TORCH_CPU_INDEX) $(TORCH)
	@grep -Eq '^cuda.*= None' $(1)/lib/python*/site-packages/torch/version.py || \
		{ echo "$(TORCH) in $(1) is a CUDA build. Remove it, and run make again."; exit 1; }
	$(BIN)/uv pip install --quiet --python $(1) $(TORCH)
endef

.venv/ready: setup.cfg requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(call install_torch,.venv)
	$(INSTALL) $(TORCH) -r requirements-dev.txt -e '.[jax,torch]'
	touch $@

$(SETS:%=.venv/%/ready): .venv/%/ready: tests/versions/%.txt .venv/ready
	$(BIN)/uv venv --quiet --clear --python $(PYTHON_$*) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) -r $< -r requirements-dev.txt uv -e '.[jax]'
	touch $@

.venv/keras-%/ready: .venv/ready
	$(INSTALL) --no-deps --target $(@D) keras==$*
	touch $@

.venv/keras-nightly/ready: .venv/ready
	$(INSTALL) --no-deps --target $(@D) --upgrade --prerelease allow keras-nightly

.venv/third-party/ready: tests/third_party/requirements.txt .venv/ready
	$(INSTALL) --no-deps --target $(@D) -r $<
	touch $@

# An environment of its own, since the site needs no Keras and no backend.
.venv/docs/ready: requirements-docs.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check -r $<
	touch $@

.venv/bench/ready: benchmarks/requirements.txt .venv/ready
	$(INSTALL) --no-deps --target $(@D) -r $<
	touch $@
