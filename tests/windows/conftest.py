import sys

import pytest

# `make test-windows` runs these under Wine.
collect_ignore_glob = [] if sys.platform == "win32" else ["*"]


@pytest.fixture(autouse=True)
def in_a_folder_as_people_have_them(tmp_path, monkeypatch):
    folder = tmp_path / "My Apps" / "Café"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
