PYTHON ?= python3
export ORT_DISABLE_TELEMETRY = 1
export HF_HUB_DISABLE_TELEMETRY = 1

# The demo has a small environment, and the real packages have their own. The rest use one with every driver and tool.
RUN = .venv/bin/python
DEMO = .venv-demo/bin/python

# $(call environment,FOLDER,EXTRAS,GROUPS), pinned by the rule's constraints file.
# pip leaves an editable install without bytecode, and start-up is timed.
define environment
$(PYTHON) -m venv $(1)
$(1)/bin/python -m pip install --quiet "pip>=25.1"
$(1)/bin/python -m pip install --quiet -c $(filter constraints%,$^) -e ".[$(2)]" $(addprefix --group ,$(3))
$(1)/bin/python -m compileall -q protos client daemon
touch $(1)/ready
endef

# $(call onnx-export,MODEL,TASK) has optimum write the target's folder, which appears only when it is whole.
# The environment is no prerequisite, so that a model that is there needs no PyTorch.
define onnx-export
$(MAKE) .venv-apps/ready
rm -rf $(@D) $(@D).partial
.venv-apps/bin/optimum-cli export onnx --model $(1) --task $(2) $(@D).partial
mv $(@D).partial $(@D)
endef

.PHONY: demo test test-slow test-slurm test-systemd test-gpu test-cuda lint conformance sycl-models soak apps apps-light bench bench-peers protos
.NOTPARALLEL:

demo: .venv-demo/ready
	$(DEMO) -m benchmarks.demo

test: .venv/ready
	$(RUN) -m pytest -n 2 --dist loadfile -m "not slow" $(ARGS)

test-slow: .venv/ready
	$(RUN) -m pytest -n 2 --dist loadfile -m slow $(ARGS)

test-systemd: .venv/ready
	$(RUN) -m pytest tests/systemd $(ARGS)

test-gpu: .venv/ready test-cuda
	$(RUN) -m tests.gpu.standins setup
	$(RUN) -m pytest -n 2 --dist loadfile tests/gpu $(ARGS)

test-slurm: .venv/ready
	$(RUN) -m pytest tests/slurm $(ARGS)

test-cuda: .venv-cuda/ready
	.venv-cuda/bin/python -m pytest tests/cuda $(ARGS)

lint: .venv/ready
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	.venv/bin/lint-imports

conformance: .venv/ready
	$(RUN) -m tests.conformance $(ARGS)

sycl-models: .venv/ready
	$(RUN) -m tests.sycl_models.conformance
	$(RUN) -m pytest tests/sycl_models/real_models.py $(ARGS)

soak: .venv/ready
	$(RUN) -m tests.soak $(ARGS)

apps: .venv-apps/ready build/models/smollm2/model.onnx build/models/t5-small/decoder_model_merged.onnx
	.venv-apps/bin/python -m tests.apps $(ARGS)

apps-light: .venv-apps-light/ready
	.venv-apps-light/bin/python -m tests.apps --light $(ARGS)

bench: .venv/ready build/models/smollm2/model.onnx build/models/distilgpt2/model.onnx
	$(RUN) -m benchmarks.bench $(ARGS)

bench-peers: .venv/ready
	$(RUN) -m benchmarks.peers $(ARGS)

protos: .venv/ready
	$(RUN) protos/generate.py

.venv/ready: pyproject.toml constraints.txt
	$(call environment,.venv,daemon$(,)http$(,)openvino$(,)qnn$(,)sycl,test lint)

.venv-demo/ready: pyproject.toml constraints.txt
	$(call environment,.venv-demo,daemon,demo)

.venv-cuda/ready: export PIP_COMPILE = 0
.venv-cuda/ready: pyproject.toml constraints.txt
	$(call environment,.venv-cuda,daemon-base,test-cuda)

.venv-apps/ready: pyproject.toml constraints-apps.txt
	$(call environment,.venv-apps,daemon,apps)

.venv-apps-light/ready: pyproject.toml constraints-apps.txt
	$(call environment,.venv-apps-light,daemon,apps-light)

build/models/smollm2/model.onnx:
	$(call onnx-export,HuggingFaceTB/SmolLM2-135M-Instruct,text-generation-with-past)

build/models/distilgpt2/model.onnx:
	$(call onnx-export,distilbert/distilgpt2,text-generation-with-past)

build/models/t5-small/decoder_model_merged.onnx:
	$(call onnx-export,google-t5/t5-small,text2text-generation-with-past)

, := ,
