# Every target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
INCLUDES = $$($(BIN)/python -m pybind11 --includes | sed 's/-I/-isystem /g')
SANITIZE := -Og -g1 -fPIC -pthread -march=native -DPILR_ONE_TARGET -D_GLIBCXX_ASSERTIONS -Wno-psabi \
	-fsanitize=address,undefined -fno-sanitize-recover=all
CPP := $(wildcard cpp/*/*.?pp)
LOWEST := $(VENV)-lowest
BOUNDS := $(abspath $(LOWEST))/bounds.txt
TRIAL := PATH="$$trial/bin" PYTHONPATH= "$$trial/bin/python"

.PHONY: demo test test-slow test-lowest wheel lint calibration coverage maps variations bench bench-selection bench-threads sanitize fuzz

demo: $(VENV)/built
	$(BIN)/python examples/demo.py

test: $(VENV)/built $(VENV)/with-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal -m 'not slow' $(ARGS)

test-slow:
	$(MAKE) test ARGS='-m slow'

# The same tests in a second environment, where each `>=` of pyproject.toml is `==`, the build's own included.
# Warnings are errors, and later pyparsing and pytest deprecate what old Matplotlib and scikit-learn ask of them.
test-lowest:
	mkdir -p "$(LOWEST)"
	$(PYTHON) -c "import tomllib; file = tomllib.load(open('pyproject.toml', 'rb')); project = file['project']; \
		lists = file['build-system']['requires'], project['dependencies'], *project['optional-dependencies'].values(); \
		print(*sorted({r.replace('>=', '==') for r in sum(lists, []) if '>=' in r}), 'pyparsing<3.3', 'pytest<9', \
		sep='\n')" > "$(BOUNDS)"
	PIP_CONSTRAINT="$(BOUNDS)" PIP_BUILD_CONSTRAINT="$(BOUNDS)" $(MAKE) test VENV="$(LOWEST)"

# Leaves the sdist, and the repaired wheel built from it, in dist/. The wheel is then tried as a user would: outside the
# checkout, in an empty environment that is all of the PATH, and so without a compiler.
wheel: $(VENV)/with-wheel
	rm -rf build/wheel dist
	$(BIN)/python -m build --outdir build/wheel
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl
	mv build/wheel/*.tar.gz dist
	trial=$$(mktemp -d) && trap 'rm -rf "$$trial"' EXIT && $(PYTHON) -m venv "$$trial" && \
		awk '/^```/ && inside {exit} inside; /^```python/ {inside = 1}' README.md > "$$trial/example.py" && \
		test -s "$$trial/example.py" && cd "$$trial" && \
		$(TRIAL) -m pip install --quiet --disable-pip-version-check --only-binary :all: "$(CURDIR)"/dist/*.whl && \
		$(TRIAL) -W error example.py

lint: $(VENV)/built $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run -Werror $(CPP)

# ARGS may be the first seed and the number of problems.
calibration: $(VENV)/built $(VENV)/with-test
	OMP_NUM_THREADS=1 $(BIN)/python tests/calibration_problems.py $(ARGS)

# ARGS may be the first seed and the number of problems of each design.
coverage: $(VENV)/built
	OMP_NUM_THREADS=1 $(BIN)/python tests/coverage_problems.py $(ARGS)

# ARGS may be the first seed and the number of maps of each kind.
maps: $(VENV)/built
	OMP_NUM_THREADS=1 $(BIN)/python tests/map_problems.py $(ARGS)

# ARGS may be the first seed and the number of problems. It takes times, so run nothing beside it.
variations: $(VENV)/built
	OMP_NUM_THREADS=1 $(BIN)/python tests/variation_problems.py $(ARGS)

# ARGS may be a regular expression that picks cases.
bench: $(VENV)/built $(VENV)/with-bench
	-sh benchmarks/install_peers.sh $(BIN)/python
	$(BIN)/python -m benchmarks.table $(ARGS)

# ARGS may be the number of seeds, and names of problems.
bench-selection: $(VENV)/built
	$(BIN)/python -m benchmarks.selection $(ARGS)

bench-threads: $(VENV)/built
	$(BIN)/python -m benchmarks.threads $(ARGS)

sanitize: $(VENV)/built $(VENV)/with-test $(VENV)/with-lint
	rm -rf build/sanitize && mkdir -p build/sanitize && cp -r src/pilr build/sanitize && rm build/sanitize/pilr/_native*.so
	ls $(filter %.cpp,$(CPP)) | xargs -P 4 -I {} sh -c "$(CXX) -std=c++17 $(SANITIZE) $(INCLUDES) -c {} -o build/sanitize/\$$(basename {}).o"
	$(CXX) $(SANITIZE) -shared build/sanitize/*.o -o build/sanitize/pilr/_native.so
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
		PYTHONPATH=build/sanitize NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=build/sanitize/cache \
		$(BIN)/python -m pytest --capture=sys tests/kernels tests/linalg tests/bases tests/forward tests/variety \
		tests/regression/test_sweep.py tests/regression/test_nonlinear.py::test_adam_matches_a_numpy_twin

fuzz: $(VENV)/built $(VENV)/with-test
	PILR_FUZZ_SECONDS=60 PILR_RANK_MATRICES=2000 $(BIN)/python -m pytest -k 'fuzzed or agrees_with_the_svd'

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/built: pyproject.toml setup.py $(CPP) | $(BIN)/python
	$(PIP) --editable .
	touch $@

# Installs an extra's packages without building pilr again.
$(VENV)/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -c "import tomllib; print(*tomllib.load(open('$<', 'rb'))['project']['optional-dependencies']['$*'], sep='\n')" > $@.txt
	$(PIP) --requirement $@.txt
	touch $@
