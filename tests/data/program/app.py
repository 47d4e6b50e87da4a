"""Runs model.py under a fixed name, so that its lines match a stored record from any folder."""

from pathlib import Path

exec(compile(Path("model.py").read_text(), "/srv/sample/model.py", "exec"))
