# BACKENDS narrows a target. ARGS goes to pytest, the benchmarks or the replay.
BACKENDS ?= jax torch tensorflow
FOREIGN := $(filter-out tensorflow,$(BACKENDS))
# Each has its pins in tests/versions.
SETS := oldest middle newest
PYTHON_oldest ?= 3.11
PYTHON_middle ?= 3.12
PYTHON_newest ?= 3.13
RELEASES := 3.10.0 $(foreach n,0 1 2 3,3.11.$n) $(foreach n,0 1 2 3 4,3.12.$n) \
	3.13.0 3.13.1 3.13.2 3.14.0 3.14.1 3.15.0 3.15.1 3.16.0
# The minor releases that no set has.
OTHER_KERAS := 3.11.3 3.12.4 3.14.1 3.15.1
TORCH := torch==2.13.0

BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
PYTEST := -m pytest -q -n auto --dist worksteal
CORE := $(PYTEST) -m core --ignore tests/conformance $(ARGS)
# The last Keras that ships its tests, and the newest that KerasHub takes.
KERAS_3_15 := $(CURDIR)/.venv/keras-3.15.1
export TF_CPP_MIN_LOG_LEVEL ?= 2
# Without cached bytecode, each new interpreter compiles the frameworks again.
unexport PYTHONDONTWRITEBYTECODE

# $(call each,backends,command) stops at the first backend on which it fails.
each = for backend in $(1); do echo "== $@ on $$backend"; \
	BACKENDS='$(1)' KERAS_BACKEND=$$backend OMP_NUM_THREADS=1 $(2) || exit 1; done

.PHONY: demo test test-suite test-all test-nightly test-third-party test-gpu
.PHONY: keras-tests replay fingerprints lint docs bench
.SECONDARY:
.NOTPARALLEL:

demo: .venv/ready
	@$(call each,$(FOREIGN),$(BIN)/python examples/demo.py)

test: test-suite test-oldest

test-suite: .venv/ready
	@$(call each,$(BACKENDS),$(BIN)/python $(PYTEST) $(ARGS))

test-all: $(SETS:%=test-%) $(OTHER_KERAS:%=test-keras-%) test-third-party replay
	$(MAKE) test-suite ARGS=--slow

# On JAX, the one backend whose release is tied to that of TensorFlow.
$(SETS:%=test-%): test-%: .venv/%/ready
	@$(call each,jax,$(<D)/bin/python $(CORE))

test-keras-%: .venv/keras-%/ready
	@$(call each,$(BACKENDS),PYTHONPATH=$(CURDIR)/$(<D) $(BIN)/python $(CORE))

test-nightly: .venv/ready
	$(INSTALL) --no-deps --target .venv/nightly -U --prerelease allow keras-nightly tf-nightly
	@$(call each,$(BACKENDS),PYTHONPATH=$(CURDIR)/.venv/nightly $(BIN)/python $(CORE))

test-third-party: .venv/keras-3.15.1/ready .venv/third-party/ready
	@export PYTHONPATH=$(KERAS_3_15):$(CURDIR)/.venv/third-party; \
		$(call each,$(BACKENDS),$(BIN)/python $(PYTEST) tests/third_party)

# In your own environment, since .venv has CPU builds. Each test gets a new process,
# because a framework that has taken a GPU does not give it back.
ON_GPU := XLA_PYTHON_CLIENT_PREALLOCATE=false python3 -m pytest -q
test-gpu:
	@$(call each,$(BACKENDS),bash -o pipefail -c \
		"$(ON_GPU) --collect-only tests/gpu | grep :: | xargs -n 1 env $(ON_GPU)")

keras-tests: .venv/keras-3.15.1/ready
	@$(call each,$(BACKENDS),PYTHONPATH=$(KERAS_3_15) $(BIN)/python tools/keras_suite.py $(ARGS))

REPLAY := $(BIN)/python -m tests.conformance.replay
replay: .venv/keras-3.15.1/ready
	@$(call each,$(lastword $(FOREIGN)),PYTHONPATH=$(KERAS_3_15) $(REPLAY) --record)
	@$(call each,$(FOREIGN),$(REPLAY) $(ARGS))

fingerprints: $(RELEASES:%=.venv/keras-%/ready)
	$(BIN)/python tools/fingerprints.py $(^D)

lint: .venv/ready docs
	$(BIN)/ruff check . && $(BIN)/ruff format --check .
	$(BIN)/mypy && $(BIN)/lint-imports --no-cache

# Open build/site/index.html. A broken link fails the build.
docs: .venv/docs/ready
	.venv/docs/bin/python tools/site_pages.py
	.venv/docs/bin/zensical build --clean --strict --config-file build/site.yml

bench: .venv/bench/ready
	PYTHONPATH=$(CURDIR):$(CURDIR)/.venv/bench $(BIN)/python benchmarks/run.py $(ARGS)

# PyPI's torch for Linux needs several GB of CUDA, so take the CPU build: from a
# folder of wheels if pip is set up with one, or else from PyTorch's index.
.venv/ready: setup.cfg requirements-dev.txt
	python3 -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/pip install --quiet --no-deps --no-index $(TORCH) 2>/dev/null || \
		$(BIN)/pip install --quiet --no-deps --index-url https://download.pytorch.org/whl/cpu $(TORCH)
	$(INSTALL) $(TORCH) -r requirements-dev.txt -e '.[jax,torch]'
	touch $@

$(SETS:%=.venv/%/ready): .venv/%/ready: tests/versions/%.txt .venv/ready
	$(BIN)/uv venv --quiet --clear --python $(PYTHON_$*) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) -r $< -r requirements-dev.txt uv -e '.[jax]'
	touch $@

.venv/keras-%/ready: .venv/ready
	$(INSTALL) --no-deps --target $(@D) keras==$* && touch $@

.venv/third-party/ready: tests/third_party/requirements.txt .venv/ready
	$(INSTALL) --no-deps --target $(@D) -r $< && touch $@

.venv/bench/ready: benchmarks/requirements.txt .venv/ready
	$(INSTALL) --no-deps --target $(@D) -r $< && touch $@

# An environment of its own, since the site needs no Keras and no backend.
.venv/docs/ready: requirements-docs.txt
	python3 -m venv $(@D) && $(@D)/bin/pip install --quiet -r $< && touch $@
