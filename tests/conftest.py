import gc
import os
import sys
from pathlib import Path

import pytest
from harness import ROOT
from hypothesis import settings

from hangbisect.model.flags import NAMES, is_selector

pytest_plugins = ["workaround_cases"]

gc.set_threshold(200_000)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--regenerate", action="store_true", help="rewrite the golden files in tests/golden")


@pytest.fixture(autouse=True)
def clean_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    paths = (str(ROOT), str(ROOT / "tests/quick_start"), os.environ.get("PYTHONPATH"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, paths)))
    for name in NAMES:
        if not is_selector(name):
            monkeypatch.delenv(name, raising=False)
