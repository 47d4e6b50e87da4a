"""An aten op's sizes are named by its schema in text, and keep their keys in the JSON."""

import sys

from fake_supervisor import FakeSupervisor
from harness import hangbisect, write

from hangbisect import Observer, Settings
from hangbisect.commands import jobs, requests
from hangbisect.report import terminal
from hangbisect.report.markdown import bug_report


def test_the_names_go_from_a_trace_through_its_shape_list_into_a_rule():
    app = write("app.py", "import torch\ntorch.empty(2, 9).cumsum(1)")
    assert hangbisect("trace", "--out=traced", "--device=cpu", "--", sys.executable, app).code == 0
    fake = FakeSupervisor(lambda case: case.dims["d1"] > 5)
    job = requests.scan_job("traced/shapes.toml", {}, Settings(out="out", hang_cost=10), Observer())
    result = jobs.start(job, Observer(), fake._open)
    (finding,) = result.findings
    assert (finding.smallest.dims, finding.matters) == ({"d0": 1, "d1": 6}, ("d1",))
    assert "aten.cumsum(input[1, 6], dim=1) fp32" in terminal.render(result)
    report = bug_report(result)
    assert "input.size(1) from 6 up" in report and "d1" not in report

    hung = {tuple(case.dims.values()) for case, _ in fake.runs if case.dims["d1"] > 5}
    assert finding.rule_evidence.failing == len(hung)
    assert finding.rule_evidence.failed_at == {"d1": tuple(sorted({size for _, size in hung}))}
