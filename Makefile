PYTHON ?= python3
BIN := .venv/bin
ROCM := build/rocm
WINDOWS := build/windows
WINE := tests/windows/wine.sh $(WINDOWS)

# Only what is imported gets compiled, and that once: the tests start Python hundreds of times.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-rocm test-windows wheel

demo: .venv/installed
	@echo "This hang is SIMULATED, by examples/simulated_driver.py. No GPU is used."
	PATH="$(BIN):$$PATH" hangbisect fix --timeout 3 --device cpu --setup examples/simulated_driver.py \
		-- python examples/small_model.py

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -c "import torch._inductor.compile_fx" & $(BIN)/mypy && wait  # compiled on the idle core
	$(BIN)/mypy --platform win32 --exclude under_test/os/linux/ --cache-dir .mypy_cache/win32
	@# Real deadlines can pass on cores that four workers share, so what fails there has to pass alone.
	$(BIN)/pytest -n 4 --dist worksteal -m "not slow" || $(BIN)/pytest --last-failed -m "not slow"

test-slow: .venv/installed
	$(BIN)/pytest -n 4 --dist worksteal -m slow

# ROCm's real runtime over a SIMULATED kernel driver, as root: see docs/rocm.md.
test-rocm: .venv/installed $(ROCM)/root/driver.so
	install $(BIN)/py-spy $(ROCM)/root/usr/bin
	ROCM_ROOT="$(CURDIR)/$(ROCM)/root" $(BIN)/pytest -n 2 tests/rocm

$(ROCM)/unpacked:
	tests/unpack_debian.sh $(ROCM) experimental python3 linux-libc-dev libdrm-dev libamdhip64-7 libamd-comgr3 librocblas5
	touch $@

$(ROCM)/root/driver.so: $(wildcard tests/rocm/driver/*) $(ROCM)/unpacked
	$(CC) -O1 -Wall -shared -fPIC -pthread -idirafter $(ROCM)/root/usr/include -o $@ $(filter %.c,$^)

# Windows' Python and torch under Wine, with hangbisect from a wheel. It needs root and micromamba: see docs/windows.md.
test-windows: wheel $(WINDOWS)/installed
	$(WINE) python -m pip install --quiet --no-deps --force-reinstall build/wheel/*.whl
	trap '$(WINE) --stop' EXIT; $(WINE) pytest -c tests/windows/pytest.ini tests/windows $(PYTEST_ARGS) </dev/null

wheel:
	rm -rf build/wheel build/lib
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir build/wheel .

$(WINDOWS)/unpacked:
	tests/unpack_debian.sh $(WINDOWS) unstable wine wine64
	rm -rf $(WINDOWS)/python
	micromamba create --quiet --yes --root-prefix $(CURDIR)/$(WINDOWS)/packages --prefix $(CURDIR)/$(WINDOWS)/python \
		--platform win-64 --channel conda-forge python=3.11 pip powershell=7.5
	cd $(WINDOWS)/python && mv lib/python3.11/site-packages/* Lib/site-packages && rm -r lib bin ../packages
	find $(WINDOWS)/python -name "*.pdb" -delete  # Wine crashes on them, in py-spy
	touch $@

$(WINDOWS)/installed: $(WINDOWS)/unpacked pyproject.toml requirements-dev.txt | wheel
	$(WINE) python -m pip install --quiet --no-compile --constraint requirements-dev.txt build/wheel/*.whl numpy pytest
	touch $@

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -r requirements-dev.txt -e . --config-settings editable_mode=compat
	touch $@
