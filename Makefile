PYTHON ?= $(if $(filter Windows_NT,$(OS)),python,python3)
SCRIPTS := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
BIN := .venv/$(SCRIPTS)
UV := .venv-uv/$(SCRIPTS)/uv
INSTALL := $(UV) pip install --quiet --compile-bytecode --constraint constraints.txt
REQUIREMENTS := pyproject.toml constraints.txt CombinerSeg/hypercombiner/requirements.txt
WEIGHTS := CombinerSeg/hypercombiner/weights
PYTEST := -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# TESTS selects test files or directories. Each one runs in the environment that it needs.
TESTS ?= Testing Testing/slicer_modules
SLICER_TESTS := $(filter Testing/slicer_modules%,$(TESTS))
ENGINE_TESTS := $(filter-out $(SLICER_TESTS),$(TESTS))

.PHONY: demo test test-engine test-slicer lint cuda benchmark accuracy
.PHONY: weights zone-weights lesion-weights radiomics-weights significance-weights

demo: .venv/.engine
	$(BIN)/hypercombiner demo --out demo

test: $(if $(ENGINE_TESTS),test-engine) $(if $(SLICER_TESTS),test-slicer)

test-engine: .venv/.test
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) $(ENGINE_TESTS)

test-slicer: .venv-slicer/.test
	OMP_NUM_THREADS=1 .venv-slicer/$(SCRIPTS)/python $(PYTEST) $(SLICER_TESTS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -c "import sys; sys.path += ['CombinerSeg', 'RuleExplorer']; \
	  from importlinter.cli import lint_imports_command as lint; lint(['--no-cache'])"

# It installs nothing, so that it runs on a GPU machine that has only numpy and torch.
cuda:
	$(PYTHON) Testing/benchmarks/gpu.py

# The rest need the public scans, in the directory that HYPERCOMBINER_TEST_DATA names.
benchmark: .venv/.peers .venv-slicer/.test runs/cohort
	$(BIN)/python Testing/benchmarks/speed runs/cohort --work runs/benchmark --write

accuracy: .venv/.test runs/cohort runs/prostatex-masks
	$(BIN)/python Testing/benchmarks/detection.py runs/prostatex-masks
	$(BIN)/python Testing/benchmarks/dwi_slices.py runs/prostatex-masks "$$HYPERCOMBINER_TEST_DATA/finding-patches.npz"
	$(BIN)/python Testing/benchmarks/alignment.py runs/cohort
	$(BIN)/python Testing/benchmarks/discovery.py
	$(BIN)/python Testing/benchmarks/tofts.py "$$HYPERCOMBINER_TEST_DATA"
	$(BIN)/python Testing/benchmarks/sectors.py "$$HYPERCOMBINER_TEST_DATA"
	$(BIN)/python Testing/benchmarks/significance.py runs/cohort
	$(BIN)/python Testing/benchmarks/resuming.py runs/cohort

# Each training run resumes if it was stopped, and is skipped once it is done.
weights: zone-weights lesion-weights

zone-weights: runs/weights/anatomy.safetensors
lesion-weights: runs/weights/lesions.safetensors
zone-weights lesion-weights:
	cp $^ $(^:.safetensors=.md) $(WEIGHTS)

runs/weights/anatomy.safetensors: | .venv/.test runs/cohort
	$(BIN)/hypercombiner-train training/recipes/anatomy.toml --data runs/cohort --out $(@D)

runs/weights/lesions.safetensors: | .venv/.test runs/prostatex-masks
	$(BIN)/hypercombiner-train training/recipes/lesions.toml --data runs/prostatex-masks --out $(@D)

radiomics-weights: .venv/.test runs/cohort
	$(BIN)/hypercombiner-train training/recipes/radiomics-t2w.toml --data runs/cohort/manifest.csv --out runs/radiomics
	cp runs/radiomics/radiomics.safetensors $(WEIGHTS)/radiomics-t2w.safetensors
	sed 's/`radiomics\./`radiomics-t2w./' runs/radiomics/radiomics.md > $(WEIGHTS)/radiomics-t2w.md

significance-weights: .venv/.test runs/cohort
	for name in significance significance-crf-xmasnet; do \
	  $(BIN)/hypercombiner-train training/recipes/$$name.toml --data runs/cohort --out runs/$$name && \
	  cp runs/$$name/significance.safetensors $(WEIGHTS)/$$name.safetensors && \
	  sed "s/\`significance\./\`$$name./" runs/$$name/significance.md > $(WEIGHTS)/$$name.md || exit; \
	done

runs/cohort: | .venv/.test
	$(BIN)/python -m hypercombiner_training.prostatex "$${HYPERCOMBINER_TEST_DATA:?is not set}" $@

runs/prostatex-masks:
	mkdir -p $@.partial
	for archive in "$${HYPERCOMBINER_TEST_DATA:?is not set}"/cohort/fold-*.tar.bz2; do \
	  tar -xjf "$$archive" -C $@.partial || exit; \
	done
	mv $@.partial $@

# uv finds or downloads each interpreter, so any Python can start here. It runs outside the checkout
# because pyenv would otherwise insist on the version in .python-version.
$(UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/.venv-uv"
	.venv-uv/$(SCRIPTS)/python -m pip install --quiet uv

# PYENV_VERSION lets uv see a pyenv interpreter that .python-version hides.
.venv/pyvenv.cfg: VERSION = $(shell cat .python-version)
.venv-slicer/pyvenv.cfg: VERSION = 3.12
.venv/pyvenv.cfg .venv-slicer/pyvenv.cfg: .python-version | $(UV)
	PYENV_VERSION=$(VERSION) $(UV) venv --quiet --clear --seed --python $(VERSION) $(@D)

.venv/.engine: $(REQUIREMENTS) .venv/pyvenv.cfg
	$(INSTALL) --python .venv --editable .
	touch $@

# PyRadiomics is the tests' reference. Its own release does not build on Python 3.12 or newer, but this fork does.
.venv/.test: $(REQUIREMENTS) .venv/pyvenv.cfg
	$(INSTALL) --python .venv --editable ".[test]"
	$(INSTALL) --python .venv pyradiomics-bhklab || echo "PyRadiomics needs a C compiler. The comparisons with it will skip."
	touch $@

.venv-slicer/.test: $(REQUIREMENTS) Testing/environments/slicer.txt .venv-slicer/pyvenv.cfg
	$(INSTALL) --python .venv-slicer --constraint Testing/environments/slicer.txt --editable ".[test-slicer]"
	touch $@

.venv/.peers: .venv/.test
	$(INSTALL) --python .venv h5py onnxruntime
	$(INSTALL) --python .venv --no-deps lavlab-taps==1.1.2 flash-radiomics==1.0.0
	touch $@
