PYTHON ?= python3
BIN := .venv/bin
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
# A prefix such as registry.example.com/team/
REGISTRY ?=
BUILD ?= $(if $(shell docker info >/dev/null 2>&1 && echo yes),docker build,buildah bud)

# The CUDA build of torch that the null GPU runs, and the Python of its environment.
TORCH ?= 2.16.0
GPU_PYTHON ?= $(BIN)/python
GPU_VENV := .venv-cuda-$(TORCH)
GPU_TESTS ?= not acceptance

.PHONY: quickstart test test-fast test-gpu-path acceptance gpu-kit lint format generate lock images publish

quickstart: .venv/.trainer
	$(BIN)/trainmaster run examples/quickstart/job.yaml

# A worker for each of two cores, and one for the cluster's tests, which mostly wait.
test: lint
	$(BIN)/pytest -m "not acceptance and not null_gpu" --numprocesses 3 --dist loadgroup

test-fast: .venv/.dev
	$(BIN)/pytest tests/unit

test-gpu-path: $(GPU_VENV)/.ready
	$(GPU_VENV)/bin/python -m tests.null_gpu $(GPU_VENV)/bin/pytest tests/gpu_path -m "$(GPU_TESTS)" --numprocesses 2

acceptance: .venv/.dev
	$(BIN)/pytest -m "acceptance and not null_gpu" -s

gpu-kit: .venv/.dev
	$(BIN)/python -m benchmarks.gpu_host --pack 3.12

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

generate: .venv/.dev
	$(BIN)/python -m tools.generate
	$(BIN)/python -m tools.measure_models

lock: .venv/.dev
	$(BIN)/python -m tools.lock

images:
	$(BUILD) $(BUILD_FLAGS) $(if $(OPERATOR_BASE),--build-arg BASE_IMAGE=$(OPERATOR_BASE)) \
		-f Dockerfile -t $(REGISTRY)trainmaster-operator:$(VERSION) .
	$(BUILD) $(BUILD_FLAGS) $(if $(TRAINER_BASE),--build-arg BASE_IMAGE=$(TRAINER_BASE)) \
		-f trainer_image/Dockerfile -t $(REGISTRY)trainmaster-trainer:$(VERSION) .

# The chart goes last, so that it never names an image that is not there.
publish: .venv/.cli
	$(BIN)/python -m tools.release '$(TAG)' '$(REGISTRY)' dist
	$(MAKE) images
	$(firstword $(BUILD)) push $(PUSH_FLAGS) $(REGISTRY)trainmaster-operator:$(VERSION)
	$(firstword $(BUILD)) push $(PUSH_FLAGS) $(REGISTRY)trainmaster-trainer:$(VERSION)
	helm push $(HELM_FLAGS) dist/trainmaster-$(VERSION).tgz oci://$(REGISTRY)charts

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.cli: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.trainer: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[trainer]'
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[operator,megatron,dev]'
	touch $@ .venv/.trainer .venv/.cli

$(GPU_VENV)/.ready: pyproject.toml constraints.txt | .venv/.dev
	$(BIN)/uv venv --quiet --allow-existing --python $(GPU_PYTHON) $(GPU_VENV)
	grep -v '^torch==' constraints.txt > $(GPU_VENV)/constraints.txt
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(GPU_VENV) --constraint $(GPU_VENV)/constraints.txt \
		torch==$(TORCH) --editable '.[megatron]' nvidia-cuda-cccl hypothesis psutil pytest pytest-timeout pytest-xdist
	touch $@
