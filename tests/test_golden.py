"""What a user sees of a result: the terminal, the report and the JSON. `pytest --regenerate` rewrites the files.

A scenario is a folder of tests/golden with a scenario.toml, which has one of:

- `stored`: a run's folder in tests/data, and under `[changes]` any keys of its result to replace;
- `recorded = true`: its own result.json, which a real run wrote;
- `op` and `shapes`, which run under the SIMULATED supervisor with `[options]` and `[settings]`. A case fails if
  `fails_when`, an expression over its dims and choices, holds: with the text of `error`, or else by a hang.
"""

import json
import re
from pathlib import Path

import msgspec
import pytest
from fake_supervisor import FakeSupervisor, error
from harness import DATA
from msgspec.structs import replace

from hangbisect import __version__, load_result, to_json
from hangbisect.report import terminal
from hangbisect.report.markdown import bug_report
from hangbisect.report.screen import rows_of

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


def result_of(folder):
    scenario = msgspec.toml.decode((folder / "scenario.toml").read_text())
    if scenario.get("recorded"):
        return replace(load_result(folder), run="out")
    return stored_result(**scenario) if "stored" in scenario else simulated_result(**scenario)


def assert_within_limits(result):
    """One screen, on which only a command or a path is too wide. And 60 lines of the report are not folded."""
    shown = terminal.render(result)
    assert rows_of(shown) < 24
    assert all(line.startswith("  ") or "/" in line for line in shown.splitlines() if len(line) > 80)
    for form in ("rocm", "pytorch"):
        unfolded = re.sub(r"^<details>.*?^</details>$", "fold", bug_report(result, form), flags=re.M | re.S)
        assert len(unfolded.splitlines()) <= 60


def swollen(value):
    """The JSON value with each list ten times as long, and each message many lines long."""
    if isinstance(value, dict):
        texts = {key: "many words\n" * 40 for key in ("message", "summary", "reason") if key in value}
        if value.get("short_script"):
            texts["short_script"] = "pass\n" * 29
        kept = ("steps", "params", "late", "program", "threads", "python", "native", "result", "queues")
        return {key: item if key in kept else swollen(item) for key, item in value.items()} | texts
    return [swollen(item) for item in value[:2]] * 10 if isinstance(value, list) else value


@pytest.mark.parametrize("folder", SCENARIOS, ids=lambda folder: folder.name)
def test_what_a_user_sees(folder, request):
    result = result_of(folder)
    assert_within_limits(result)
    shown = {
        "terminal.txt": terminal.render(result) + "\n",
        "report.md": bug_report(result).replace(f"hangbisect {__version__}", "hangbisect VERSION"),
        "result.json": to_json(result) + "\n",
    }
    for name, text in shown.items():
        if request.config.getoption("--regenerate"):
            (folder / name).write_text(text)
        assert text == (folder / name).read_text(), f"{name} differs: if that is meant, run pytest --regenerate"
    # The limits hold however much there is to say.
    Path("result.json").write_text(json.dumps(swollen(json.loads(shown["result.json"]))))
    assert_within_limits(load_result("."))


def test_the_report_of_a_fix_that_failed_is_a_bug_report_of_the_stuck_op():
    scenario = msgspec.toml.decode((Path(__file__).parent / "golden/fix-not-fixed/scenario.toml").read_text())
    report = bug_report(stored_result(**scenario))
    assert report.startswith("# [Issue]: Hang in aten.mm") and "no bug report" not in report
    assert "HSA_ENABLE_SDMA=0" in report and "python3 app.py" in report.partition("Steps to Reproduce")[2]
