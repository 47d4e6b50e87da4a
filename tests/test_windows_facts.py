"""What hangbisect knows of Windows and needs no Windows to test. The GPU and the log's entries are SIMULATED."""

import calendar
import json
import time
from dataclasses import replace

import pytest
from fake_supervisor import PASS, FakeSupervisor, error
from harness import hangbisect, write

from hangbisect.execution.pacing import seconds_to_wait
from hangbisect.execution.stop_signal import StopSignal
from hangbisect.report.markdown import bug_report
from hangbisect.under_test.common.identity import without_identity
from hangbisect.under_test.common.protocol import KernelLog
from hangbisect.under_test.os.windows_events import TimeSpan, lines_for, parse

TDR = {"TdrLevel": 3, "TdrDelay": 2, "TdrDdiDelay": 5, "TdrLimitCount": 5, "TdrLimitTime": 60}
RADEON = {"os": "Windows 11, build 26100", "vendor": "amd", "driver": "32.0.21025.1024", "tdr": TDR}
ON_A_RADEON = replace(PASS, facts=json.dumps({"device": "cuda:0", "rocm": "7.2.0", "arch": "gfx1100"}))
NOON = calendar.timegm((2026, 8, 1, 12, 0, 0))


def entry(provider, number, second, *data):
    moment = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(NOON + second))
    fields = "".join(f"<Data Name='Field'>{value}</Data>" if value else "<Data/>" for value in data)
    return (
        f"<Event xmlns='x'><System><Provider Name='{provider}'/><EventID Qualifiers='0'>{number}</EventID>"
        f"<TimeCreated SystemTime='{moment}.2500000Z'/></System><EventData>{fields}</EventData></Event>\n"
    )


def reported_reset(second, happened_at, code="141"):
    dump = time.strftime(
        r"C:\Windows\LiveKernelReports\WATCHDOG-%Y%m%d-%H%M.dmp", time.localtime(NOON + happened_at)
    )
    return entry("Windows Error Reporting", 1001, second, "", "0", "LiveKernelEvent", "n/a", "0", code, dump)


def lines(xml, start, end, earlier=(), own=()):
    spans = [TimeSpan(NOON + begins, NOON + ends) for begins, ends in earlier]
    return lines_for(parse(xml), TimeSpan(NOON + start, NOON + end), spans, dict.fromkeys(own, "python.exe"))


def test_a_reset_that_is_logged_twice_is_one_and_other_reports_are_none():
    xml = reported_reset(20, 10) + reported_reset(25, 10) + reported_reset(21, 10, code="144")
    (line,) = lines(xml + entry("Other", 1001, 20), 5, 30)
    assert line.startswith("Windows reset the GPU: LiveKernelEvent 141")


def test_a_late_entry_is_not_blamed_on_the_probe_that_runs_when_it_comes():
    xml = reported_reset(75, 10)
    assert lines(xml, 70, 80) == []
    (line,) = lines(xml, 70, 80, earlier=[(5, 12)])
    assert line.startswith("Logged late")


def test_only_our_own_crashes_are_kept():
    crash = entry("Application Error", 1000, 9, "python.exe", 3, 4, "amdhip64_7.dll", 5, 6, "c0000005", 7, "0x1f4")
    assert lines(crash, 5, 10, own=[7]) == []
    assert "crashed in amdhip64_7.dll with code c0000005" in lines(crash, 5, 10, own=[500])[0]


def test_a_blue_screen_from_a_failed_reset_is_named():
    assert "a GPU reset failed" in lines(entry("Microsoft-Windows-Kernel-Power", 41, 90, "278"), 0, 100)[0]


@pytest.mark.parametrize(
    ("failures", "settings", "seconds"),
    [
        ([99], {}, 0),
        ([10, 90, 99], {}, 55),
        ([10, 99], {}, 0),
        ([99], {"TdrLimitCount": 1}, 64),
        ([98, 99], {"TdrLevel": 0}, 0),
        ([9000, 9001], {}, 65),
    ],
)
def test_how_long_a_probe_waits_after_failures(failures, settings, seconds):
    assert seconds_to_wait(failures, 100, TDR | settings) == seconds


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves only when the run waits."""
    now = [float(NOON)]
    monkeypatch.setattr(time, "time", lambda: now[0])
    monkeypatch.setattr(StopSignal, "sleep", lambda _, seconds: now.append(now.pop() + seconds))
    return now


def test_a_search_stays_under_the_limit_of_resets_and_tries_only_flags_that_windows_reads(clock):
    resets = []

    def rule(case):
        if case.dims["out"] <= 2048 or case.env.get("PAL_DISABLE_SDMA") == "1":
            return ON_A_RADEON
        resets.append(clock[0])
        return error("RuntimeError: HIP error: unspecified launch failure")

    machine = FakeSupervisor(rule, lambda _: ON_A_RADEON, system=RADEON)
    result = machine.cases("linear", "3840x64", env={"HSA_OVERRIDE_GFX_VERSION": "10.3.0"})
    assert len(resets) > 4 and all(third - first > 60 for first, third in zip(resets, resets[2:], strict=False))
    (finding,) = result.findings
    assert finding.verdict == "hang" and [cure.env for cure in finding.cures] == [{"PAL_DISABLE_SDMA": "1"}]
    hsa = {tuple(item for item in case.env.items() if item[0].startswith("HSA_")) for case, _ in machine.runs}
    assert hsa == {(("HSA_OVERRIDE_GFX_VERSION", "10.3.0"),)}
    report = bug_report(result)
    assert "TdrDelay=2" in report and RADEON["driver"] in report and report.count("queues") == 1
    assert "synchronize" in finding.script.partition("import torch")[0] and "resource" not in finding.script


@pytest.mark.parametrize(
    ("log", "verdict", "message"),
    [((), "crash", "access violation (0xC0000005)"), (("Windows reset the GPU: x",), "hang", "the event log says")],
)
def test_an_exception_is_a_crash_unless_the_gpu_was_reset(log, verdict, message, clock):
    crash = replace(PASS, status=0xC0000005 - 2**32, phase="op", kernel_log=KernelLog("the event log", log))
    (row,) = FakeSupervisor(lambda _: crash, system=RADEON).cases("linear", "1x1", shrink=False).cases
    assert row.verdict == verdict and message in row.message


@pytest.mark.parametrize("path", [r"C:\Users\ada\app.py", "C:/Users/ada/app.py", r"c:\\Users\\ada\\app.py"])
def test_a_home_folder_is_hidden(path):
    assert without_identity(path)[:1] == "~" and "ada" not in without_identity(path)


def test_a_list_that_powershell_wrote_is_read():
    write("list.txt", "").write_text("8x4\r\n", encoding="utf-16")
    assert "8x4" in hangbisect("scan", "list.txt", "--list").out
