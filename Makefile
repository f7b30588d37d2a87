# Each target sets up what it needs in .venv, made from BASE_PYTHON.
# With PYTHON=... on the command line that Python is used as it is, and nothing is downloaded.
BASE_PYTHON ?= python3
RANKS ?= $(shell $(PYTHON) -m tools.rank_count)
ARGS ?=
LOG ?= build/gpu-check.log

# CUDA 13 needs driver 580 and compute capability 7.5. Empty where there is no GPU.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F', ' '$$1 + 0 > 0 { seen = 1; if ($$1 + 0 < 580 || $$2 + 0 < 7.5) old = 1 } \
	              END { if (seen) print old ? "cuda12" : "cuda13" }')

# A GPU machine is often offline, so gpu-check makes no .venv if BASE_PYTHON has all that it needs.
NEEDS := cupy numpy pynvml onnx pyarrow safetensors ml_dtypes pytest hypothesis scikit_build_core nanobind
ifeq ($(MAKECMDGOALS)$(wildcard .venv/installed*),gpu-check)
PYTHON := $(shell $(BASE_PYTHON) -c "import importlib.util as u, sys; \
	all(map(u.find_spec, sys.argv[1:])) and print(sys.executable)" $(NEEDS))
IS_READY := $(PYTHON)
endif

ifneq ($(IS_READY)$(findstring command line,$(origin PYTHON)),)
environment = ready-python
export PYTHONPATH := $(CURDIR)/build/site$(if $(PYTHONPATH),:$(PYTHONPATH))
else
PYTHON := .venv/bin/python
OWN_VENV := yes
# The stamp's name lists the extras that were installed.
environment = .venv/installed$(subst $() ,,$(addprefix +,$(1)))
endif

# The mpirun that came with PYTHON, or else the site's.
MPIRUN ?= $(shell PATH="$$(dirname "$$(command -v $(PYTHON))"):$$PATH" command -v mpirun)
CAN_LOAD_MPI = $(PYTHON) -c "import mpi4py; mpi4py.rc.initialize = False; import mpi4py.MPI"
ONE_THREAD = OPENBLAS_NUM_THREADS=1
# Containers run as root, which Open MPI refuses unless it is told twice.
AS_ROOT_TOO = OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
PYTEST = $(PYTHON) -m pytest -n auto --maxprocesses 8 --dist worksteal
comma := ,
PIP = $(PYTHON) -m pip --quiet
# ONNX Runtime's GPU build is for CUDA 13 from 1.27 on. It has the CPU build's files, so that must go.
GPU_RELEASES = $(if $(filter cuda13,$(CUDA)),>=1.27,>=1.24$(comma)<1.27)
GPU_RUNTIME = $(PIP) install "onnxruntime-gpu[cuda,cudnn]$(GPU_RELEASES)" && $(PIP) uninstall --yes onnxruntime \
	&& $(PIP) install --force-reinstall --no-deps "onnxruntime-gpu$(GPU_RELEASES)"
INSTALL_RUNTIME = $(if $(CUDA),$(GPU_RUNTIME),$(PIP) install "onnxruntime>=1.24")

.PHONY: run scaling test test-fast test-exhaustive test-openmpi gpu-check test-gpu test-exporters bench bench-gpu check-kernels lint clean ready-python

run: $(call environment,$(CUDA) $(if $(findstring .nc,$(ARGS))$(findstring .zarr,$(ARGS)),grid))
	@$(if $(OWN_VENV),if $(PYTHON) -m tools.lacks_runtime $(ARGS); then $(INSTALL_RUNTIME); fi)
	$(AS_ROOT_TOO) $(if $(MPIRUN),"$(MPIRUN)" -np $(RANKS)) $(PYTHON) -m mpiinfer $(ARGS)

# It measures anew each time, so the last run's folder makes way.
scaling: $(call environment,$(CUDA))
	@mkdir -p build
	$(PYTHON) -m tools.scaling_plan "$(or $(MPIRUN),mpirun)" $(RANKS) $(ARGS) >build/scaling.csv
	@rm -f build/scaling.html
	@[ ! -e build/scaling ] || { rm -rf build/scaling.old && mv build/scaling build/scaling.old; }
	$(AS_ROOT_TOO) $(PYTHON) -m mpiinfer sweep build/scaling.csv -o build/scaling
	@$(PYTHON) -m mpiinfer report build/scaling --html build/scaling.html >/dev/null
	@echo "Page       build/scaling.html"

test: $(call environment,dev $(or $(CUDA),dev-nvrtc))
	$(ONE_THREAD) $(PYTEST) -m "not exhaustive" $(ARGS)

test-fast: $(call environment,dev $(or $(CUDA),dev-nvrtc))
	$(ONE_THREAD) $(PYTEST) -m "not exhaustive and not slow" $(ARGS)

test-exhaustive: $(call environment,dev $(or $(CUDA),dev-nvrtc))
	$(ONE_THREAD) $(PYTEST) -m exhaustive $(ARGS)

# The tests that start ranks, again under Debian's Open MPI.
test-openmpi: $(call environment,dev $(or $(CUDA),dev-nvrtc))
	$(ONE_THREAD) MPIRUN=mpirun.openmpi MPI4PY_LIBMPI=libmpi.so.40 $(PYTEST) \
		tests/job tests/cli tests/cluster tests/test_api.py $(ARGS)

gpu-check: $(call environment,dev $(or $(CUDA),dev-nvrtc))
	-@$(if $(OWN_VENV),$(if $(CUDA),! $(PIP) show onnxruntime || { $(GPU_RUNTIME); }))
	$(PYTHON) -m tests.gpu_check "$(LOG)" $(ARGS)

test-gpu: $(call environment,dev $(CUDA))
	$(PYTHON) -m pytest --gpu -m gpu tests/cuda/test_fragments.py tests/backends tests/job tests/importers tests/test_api*.py $(ARGS)

test-exporters: $(call environment,dev exporters)
	$(PYTHON) -m pytest tests/exporters $(ARGS)

bench: $(call environment,bench)
	ORT_DISABLE_TELEMETRY=1 $(ONE_THREAD) $(PYTHON) -m benchmarks.cpu
	@echo
	ORT_DISABLE_TELEMETRY=1 $(ONE_THREAD) $(PYTHON) -m benchmarks.fp64
	@echo
	ORT_DISABLE_TELEMETRY=1 $(ONE_THREAD) $(PYTHON) -m benchmarks.calls
	@echo
	$(ONE_THREAD) $(PYTHON) -m benchmarks.jacobian
	@echo
	$(PYTHON) -m benchmarks.job
	@echo
	$(PYTHON) -m benchmarks.scoring
	@echo
	$(PYTHON) -m benchmarks.pipeline
	@echo
	$(PYTHON) -m benchmarks.runtime
	@echo
	$(PYTHON) -m benchmarks.grids
	@echo
	$(PYTHON) -m benchmarks.python_models

# The PyTorch that pip finds is built for CUDA 13.
bench-gpu: $(call environment,$(CUDA:cuda13=cuda13 torch))
	$(PYTHON) -m benchmarks.gpu build/bench-gpu.md

check-kernels: $(call environment,dev $(or $(CUDA),dev-nvrtc))
	$(PYTHON) -m tests.cuda.check_kernels

lint: $(call environment,dev $(or $(CUDA),dev-nvrtc))
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c "from importlinter.cli import lint_imports_command as main; main()" --no-cache --no-logo

clean:
	rm -rf .venv build dist

BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard kernels/*.h kernels/cpu/* kernels/library/* kernels/text/*)

define install
	test -x $(PYTHON) || $(BASE_PYTHON) -m venv .venv
	$(PYTHON) -m pip install --quiet --editable ".$(if $(1),[$(subst +,$(comma),$(1))])"
	@command -v mpirun >/dev/null && $(CAN_LOAD_MPI) 2>/dev/null \
		|| $(PYTHON) -m pip install --quiet mpich
	@touch $@
endef

.venv/installed: $(BUILD_INPUTS)
	$(call install,)

.venv/installed+%: $(BUILD_INPUTS)
	$(call install,$*)

# Without the build tools, the Python must have mpiinfer installed already.
ready-python:
	@if $(PYTHON) -c "import scikit_build_core, nanobind" 2>/dev/null; then \
		$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade \
			--config-settings=build-dir=build/{wheel_tag} --target build/site .; \
	fi
