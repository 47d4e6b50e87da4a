"""Running a program under the tracer alone, with no supervisor, in a fork that has torch imported already."""

import json
import os
import subprocess
import sys
from pathlib import Path

from harness import ROOT, write
from torch_forks import run_forked

from hangbisect.under_test.common import ring, trace_files

START = """
import os, runpy, sys
from hangbisect.under_test.tracer import hooks
sys.path.insert(0, {here!r})
os.chdir({here!r})
{before}
hooks.install("config.json")
try:
    runpy.run_path({app!r}, run_name="__main__")
except Exception:
    sys.excepthook(*sys.exc_info())
    sys.stdout.flush()
    os._exit(1)
"""


def configure(**config):
    Path("record").mkdir(exist_ok=True)
    basics = {"folder": os.path.abspath("record"), "supervisor": os.getpid(), "flags": [], "switches": []}
    return write("config.json", json.dumps(basics | config))


def run_traced(app, before="", **config):
    """Run `app` as app.py, with its record in the folder `record`. `before` runs ahead of the tracer."""
    configure(**config)
    return run_forked(START.format(here=os.getcwd(), app=str(write("app.py", app)), before=before))


def run_in_a_new_python(app):
    """For what happens before torch is imported."""
    startup = str(ROOT / "hangbisect/under_test/tracer/startup")
    env = os.environ | {"PYTHONPATH": startup, trace_files.CONFIG_VARIABLE: str(configure())}
    subprocess.run([sys.executable, write("app.py", app)], env=env, check=True, timeout=120)


def events(kind):
    logged = map(json.loads, Path("record/events.jsonl").read_text().splitlines())
    return [event for event in logged if event["event"] == kind]


def line(number, file="app.py"):
    return f"{os.path.abspath(file)}:{number}"


def records(prefix="ring-"):
    """The slots of every process's ring, oldest first."""
    slots = [slot for path in Path("record").glob(f"{prefix}*") for slot in ring.slots(path.read_bytes())]
    return sorted(slots, key=lambda slot: slot.began)
