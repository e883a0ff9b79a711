PYTHON ?= python3
export ORT_DISABLE_TELEMETRY = 1

# Two environments: a small one for the demo, and one with every driver and tool for the rest.
RUN = .venv/bin/python
DEMO = .venv-demo/bin/python

# $(call environment,FOLDER,EXTRAS,GROUPS). pip leaves an editable install without bytecode, and start-up is timed.
define environment
$(PYTHON) -m venv $(1)
$(1)/bin/python -m pip install --quiet "pip>=25.1"
$(1)/bin/python -m pip install --quiet -c constraints.txt -e ".[$(2)]" $(addprefix --group ,$(3))
$(1)/bin/python -m compileall -q protos client daemon
touch $(1)/ready
endef

.PHONY: demo test lint conformance soak bench bench-peers protos

demo: .venv-demo/ready
	$(DEMO) -m benchmarks.demo

test: .venv/ready
	$(RUN) -m pytest -n 2 --dist loadfile $(ARGS)

lint: .venv/ready
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	.venv/bin/lint-imports

conformance: .venv/ready
	$(RUN) -m tests.conformance $(ARGS)

soak: .venv/ready
	$(RUN) -m tests.soak $(ARGS)

bench: .venv/ready
	$(RUN) -m benchmarks.bench $(ARGS)

bench-peers: .venv/ready
	$(RUN) -m benchmarks.peers $(ARGS)

protos: .venv/ready
	$(RUN) protos/generate.py

.venv/ready: pyproject.toml constraints.txt
	$(call environment,.venv,daemon$(,)openvino$(,)qnn$(,)sycl,test lint)

.venv-demo/ready: pyproject.toml constraints.txt
	$(call environment,.venv-demo,daemon,demo)

, := ,
