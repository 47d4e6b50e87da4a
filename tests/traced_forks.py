"""Running a program under the tracer alone, with no supervisor, in a fork that has torch imported already."""

import json
import os
from pathlib import Path

from harness import write
from torch_forks import run_forked

from hangbisect.under_test.common import ring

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


def run_traced(app, before="", **config):
    """Run `app` as app.py, with its record in the folder `record`. `before` runs ahead of the tracer."""
    Path("record").mkdir(exist_ok=True)
    basics = {"folder": os.path.abspath("record"), "supervisor": os.getpid(), "flags": [], "switches": []}
    write("config.json", json.dumps(basics | config))
    return run_forked(START.format(here=os.getcwd(), app=str(write("app.py", app)), before=before))


def events(kind):
    logged = map(json.loads, Path("record/events.jsonl").read_text().splitlines())
    return [event for event in logged if event["event"] == kind]


def line(number, file="app.py"):
    return f"{os.path.abspath(file)}:{number}"


def records(prefix="ring-"):
    """The slots of every process's ring, oldest first."""
    slots = [slot for path in Path("record").glob(f"{prefix}*") for slot in ring.slots(path.read_bytes())]
    return sorted(slots, key=lambda slot: slot.began)
