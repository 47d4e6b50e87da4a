"""What a user sees of a result: the terminal, the report and the JSON. `pytest --regenerate` rewrites the files.

A scenario is a folder of tests/golden with a scenario.toml, which has one of:

- `stored`: a run's folder in tests/data, and under `[changes]` any keys of its result to replace;
- `op` and `shapes`, which run under the SIMULATED supervisor with `[options]` and `[settings]`. A case fails if
  `fails_when`, an expression over its dims and choices, holds: with the text of `error`, or else by a hang.
"""

import json
from pathlib import Path

import msgspec
import pytest
from fake_supervisor import FakeSupervisor, error
from harness import DATA
from msgspec.structs import replace

from hangbisect import __version__, load_result, to_json
from hangbisect.report import terminal
from hangbisect.report.markdown import bug_report

SCENARIOS = sorted(path.parent for path in Path(__file__).parent.glob("golden/*/scenario.toml"))


def merged(fields, changes):
    if not isinstance(fields, dict) or not isinstance(changes, dict):
        return changes
    return fields | {key: merged(fields.get(key), value) for key, value in changes.items()}


def stored_result(stored, changes=None):
    fields = merged(json.loads((DATA / stored / "result.json").read_text()), changes or {})
    Path("result.json").write_text(json.dumps(fields))
    return load_result(".")


def simulated_result(op, shapes, fails_when="False", options=None, settings=None, **failure):
    seen = error(failure["error"]) if failure else True
    fake = FakeSupervisor(lambda case: eval(fails_when, {**case.dims, **case.choices}) and seen)
    result = fake.cases(op, *shapes, options=options, hang_cost=10, **settings or {})
    return replace(result, seconds=1.0, version="VERSION")


@pytest.mark.parametrize("folder", SCENARIOS, ids=lambda folder: folder.name)
def test_what_a_user_sees(folder, request):
    scenario = msgspec.toml.decode((folder / "scenario.toml").read_text())
    result = stored_result(**scenario) if "stored" in scenario else simulated_result(**scenario)
    shown = {
        "terminal.txt": terminal.render(result) + "\n",
        "report.md": bug_report(result).replace(f"hangbisect {__version__}", "hangbisect VERSION"),
        "result.json": to_json(result) + "\n",
    }
    for name, text in shown.items():
        if request.config.getoption("--regenerate"):
            (folder / name).write_text(text)
        assert text == (folder / name).read_text(), f"{name} differs: if that is meant, run pytest --regenerate"


def test_the_report_of_a_fix_that_failed_is_a_bug_report_of_the_stuck_op():
    scenario = msgspec.toml.decode((Path(__file__).parent / "golden/fix-not-fixed/scenario.toml").read_text())
    report = bug_report(stored_result(**scenario))
    assert report.startswith("# [Issue]: Hang in aten.mm") and "no bug report" not in report
    assert "HSA_ENABLE_SDMA=0" in report and "python3 app.py" in report.partition("Steps to Reproduce")[2]
