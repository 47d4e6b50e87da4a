PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test

# Against a simulated driver. Exit code 1 means that the hang was found.
demo: .venv/installed
	@echo "This hang is SIMULATED, by examples/simulated_driver.py. No GPU is used."
	$(BIN)/hangbisect linear 3840x2560 --dtype fp16 --device cpu --timeout 3 --tokens 64 \
		--setup examples/simulated_driver.py --flag HSA_ENABLE_SDMA=0; test $$? -eq 1

# The tests start the tool hundreds of times, so it is compiled first even where Python writes no bytecode.
test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m compileall -q hangbisect
	$(BIN)/pytest -n 3 --dist worksteal

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt -e .
	touch $@
