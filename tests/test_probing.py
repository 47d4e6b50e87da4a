"""Deadlines, cost, health, resuming and scans, against a SIMULATED supervisor. No process runs here."""

import itertools
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from fake_supervisor import HANG, PASS, FakeSupervisor, MachineDown, error
from harness import every_case

from hangbisect import junit_xml, make_case
from hangbisect.codegen import kinds
from hangbisect.codegen.short_repro import as_short
from hangbisect.execution import cost
from hangbisect.execution.deadlines import Pass, short_deadline
from hangbisect.model.outcome import Outcome
from hangbisect.report import terminal
from hangbisect.store import folder

FIX = {"flags": (("FIX", "1"),)}


def past(limit, failure=HANG):
    return lambda case: any(part.dims["cols"] > limit for part in case.parts) and "FIX" not in case.env and failure


def passes(*times, wall=0.5):
    return [Pass(size, {}, Outcome("pass", seconds=seconds, wall=wall)) for size, seconds in times]


@pytest.mark.parametrize(
    ("known", "deadline"),
    [
        (passes((10, 0.01), (20, 0.01)), 30),
        (passes((10, 0.01), (20, 0.01), (30, 0.01)), 1.5),
        (passes((10, 0.0), (20, 0.2), (50, 0.5)), 8),
        (passes((10, 0.0), (20, 2), (50, 5)), 30),
    ],
)
def test_a_short_deadline_is_eight_times_what_the_passes_predict(known, deadline):
    assert short_deadline(make_case("softmax", 100), known, 30) == pytest.approx(deadline)


def test_the_price_of_a_failure_follows_what_a_pass_costs():
    hang = Outcome("hang", timed_out=True, cut_short=True, seconds=2)
    prices = [cost.measured_cost(passes((1, 0.0), wall=wall), hang, on_gpu=True) for wall in (0.01, 0.5, 7)]
    assert prices == [150, 40, 8]


def test_an_error_gets_cheaper_as_the_passes_grow_slow_and_a_hang_does_not():
    known = passes(*[(1, 0.0)] * 15, wall=0.01) + passes(*[(900, 2.0)] * 3, wall=2)
    prices = [cost.measured_cost(known, Outcome(verdict), on_gpu=True) for verdict in ("error", "hang")]
    assert prices == [8, 150]


def test_the_first_hang_and_the_last_get_the_whole_timeout_and_a_new_python():
    fake = FakeSupervisor(past(1000))
    (finding,) = fake.cases("softmax", "3000", timeout=20).findings
    hangs = [(request.limits["work"], request.fork) for case, request in fake.runs if past(1000)(case)]
    assert (finding.smallest.dims, finding.confirmed) == ({"cols": 1001}, True)
    assert hangs[0] == hangs[-1] == (20, False) and (1.5, True) in hangs


def test_a_control_that_fails_after_a_hang_stops_the_run_until_it_is_well():
    fake = FakeSupervisor(past(100), control=lambda case: len(fake.runs) == 1 and fake.boot == 1)
    assert (fake.cases("softmax", "300").exit_code, fake.resume().exit_code, len(fake.runs)) == (3, 3, 1)
    fake.boot += 1
    (finding,) = fake.resume().findings
    assert finding.smallest.dims == {"cols": 101} and any("unusable" in note for note in finding.notes)


def test_one_threshold_on_a_machine_that_every_hang_takes_down():
    def rule(case):
        if past(1234)(case):
            raise MachineDown

    fake = FakeSupervisor(rule)
    (finding,) = fake.cases("softmax", "5000", **FIX).findings
    fatal = [case.key for case, _ in fake.runs if past(1234)(case)]
    assert finding.smallest.dims == {"cols": 1235} and not finding.confirmed
    assert len(fatal) == len(set(fatal)) == fake.boot - 1 <= 4


@pytest.mark.parametrize("budget", [1, 3])
def test_a_run_that_is_stopped_and_resumed_runs_what_an_unbroken_one_runs(budget):
    whole, broken = FakeSupervisor(past(777)), FakeSupervisor(past(777))
    answer = [(f.smallest, f.rule, f.cures) for f in whole.cases("softmax", "9x3000", **FIX).findings]
    Path("out").rename("whole")
    assert broken.cases("softmax", "9x3000", max_hangs=budget, **FIX).status == "budget"
    assert [(f.smallest, f.rule, f.cures) for f in broken.resume(max_hangs=99).findings] == answer
    assert [case for case, _ in broken.runs] == [case for case, _ in whole.runs]


def test_outcomes_of_a_script_that_has_changed_are_dropped_but_not_one_that_took_the_machine_down(monkeypatch):
    def rule(case):
        if case.dims["cols"] == 300 and "FIX" not in case.env:
            raise MachineDown
        return past(100)(case)

    fake = FakeSupervisor(rule)
    fake.cases("softmax", "300", **FIX)
    before, fake.runs = [case for case, _ in fake.runs], []
    monkeypatch.setattr("hangbisect.codegen.opening._PROCESS_SETTINGS", "# another script\n")
    fake.resume()
    assert [case for case, _ in fake.runs] == before[1:]


@pytest.mark.parametrize("cure", [True, False])
def test_a_control_that_never_passed_is_a_finding_only_if_a_flag_cures_it(cure):
    fake = FakeSupervisor(past(1), control=lambda case: not (cure and "FIX" in case.env))
    result = fake.cases("softmax", "64", **FIX)
    assert (result.exit_code, result.cases[0].verdict, fake.runs) == (1 if cure else 3, None, [])
    assert [(f.smallest.op, list(map(str, f.cures))) for f in result.findings] == [("control", ["FIX=1"])] * cure


def test_an_error_of_the_setup_file_is_no_wedge():
    Path("setup.py").write_text("pass")
    fake = FakeSupervisor(past(1), control=lambda case: error("NameError: name 'rael' is not defined"))
    result = fake.cases("softmax", "64", setup="setup.py", recover_timeout=500)
    assert result.exit_code == 125 and "rael" in result.reason and not any("Waiting" in note for note in fake.notes)


@pytest.mark.parametrize("in_the_control", [False, True])
def test_what_is_not_supported_stays_untestable_and_gets_its_cure(in_the_control):
    def rule(case):
        return "FIX" not in case.env and error("RuntimeError: HIP error: invalid device function")

    fake = FakeSupervisor(rule, **{"control": rule} if in_the_control else {})
    result = fake.cases("softmax", "64", "65", **FIX)
    assert [(finding.verdict, list(map(str, finding.cures))) for finding in result.findings] == [
        ("unsupported", ["FIX=1"])
    ]
    assert result.exit_code == 125 and "FIX=1" in terminal.render(result)


def test_several_failures_are_each_shrunk_once_and_the_list_is_finished():
    fake = FakeSupervisor(lambda case: error("RuntimeError: seven") if case.dims["cols"] == 7 else past(32)(case))
    result = fake.cases("softmax", "100", "50", "200", "7", "20")
    assert [(case.verdict, case.assumed, case.finding) for case in result.cases] == [
        ("hang", False, 0),
        ("hang", True, 0),  # between two hangs
        ("hang", False, 0),  # larger than any, so it is run, but not shrunk
        ("error", False, 1),
        ("pass", False, None),
    ]
    assert [finding.smallest.dims["cols"] for finding in result.findings] == [33, 7]
    suite = ElementTree.fromstring(junit_xml(result)).find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("5", "4")


def test_one_error_in_many_cases_is_one_finding_whose_repro_is_written_once(monkeypatch):
    written, write = [], folder.write
    monkeypatch.setattr(folder, "write", lambda path, *more: written.append(path.name) or write(path, *more))
    fake = FakeSupervisor(lambda case: error(f"RuntimeError: no kernel for {case.dims['cols']} columns"))
    result = fake.cases("softmax", *map(str, range(1, 53)), shrink=False)
    assert len(result.findings) == 1 and {case.finding for case in result.cases} == {0}
    assert written.count("repro.py") <= 2 and len(terminal.render(result).splitlines()) <= 24


def test_an_exception_on_one_launcher_stops_the_others():
    seen = itertools.count()

    def rule(case):
        if next(seen) == 3:
            raise ZeroDivisionError

    fake = FakeSupervisor(rule)
    with pytest.raises(ZeroDivisionError):
        fake.cases("softmax", *map(str, range(1, 400)), launchers=("env A=1", "env A=2"))
    assert len(fake.runs) < 100


def test_with_a_shared_process_every_claim_still_has_a_fresh_one():
    fake = FakeSupervisor(past(700))
    (finding,) = fake.cases("softmax", "3000", reuse_process=True, **FIX).findings
    fresh = [case for case, request in fake.runs if not request.share]
    assert finding.smallest.dims == {"cols": 701} and len(fresh) < len(fake.runs) / 4
    short = as_short(finding.smallest, Outcome("hang", "op"))
    assert all(case in fresh for case in (finding.start, short, *finding.boundary))


def test_a_listed_case_that_fails_only_in_the_shared_process_is_called_that():
    fake = FakeSupervisor(lambda case: case.dims.get("cols") == 3 and fake.runs[-1][1].share)
    result = fake.cases("softmax", "1", "2", "3", "4", reuse_process=True)
    assert [request.share for _, request in fake.runs] == [True, True, True, False, True, False]
    assert result.verdict == "pass" and "in a process that other cases had used: hang" in result.cases[2].message


def test_where_passes_are_dear_the_run_names_the_option_once():
    fake = FakeSupervisor(lambda case: replace(PASS, wall=3))
    fake.cases("softmax", *map(str, range(1, 30)))
    assert sum("--reuse-process" in note for note in fake.notes) == 1


def test_every_param_of_a_case_is_declared_by_its_kind():
    assert all(set(case.params) <= set(kinds.kind_of(case).params) for case in every_case())
