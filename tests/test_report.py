"""The bug report, the plot and JUnit XML."""

import platform
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from harness import as_json, hangbisect, write

SAID = "``` <script>@someone</script> | # [x](y)"


@pytest.fixture
def run(tmp_path):
    body = f"""
        import os, platform, sys
        if int(sys.argv[1]) > 32 and int(sys.argv[2]) > 8 and "FIX" not in os.environ:
            raise OSError({SAID!r} + f" {{platform.node()}} {{os.environ['HOME']}}/model")
    """
    options = ("--dim", "a=64", "--dim", "b=16", "--flag", "FIX=1", "--flag", "OTHER=1", "--out", "out")
    options += ("--reuse-process",)
    env = {"HOME": str(tmp_path), "API_TOKEN": "hunter2"}
    assert as_json("run", *options, "--", write("fault.py", body), "{a}", "{b}", env=env).code == 1
    return Path("out")


def test_the_report_has_the_forms_fields_and_nothing_private(run, tmp_path):
    report = (run / "report.md").read_text()
    fields = ["Problem Description", "Operating System", "CPU", "GPU", "ROCm Version", "ROCm Component"]
    assert report.startswith("# [Issue]: ") and re.findall("^### (.*)", report, re.M)[:6] == fields
    for part in ("a from 33 up and b from 9 up", "**Works with:** FIX=1", "OTHER=1", "Failure rate", "Traceback"):
        assert part in report
    assert str(tmp_path) not in report and not re.search(rf"\b{re.escape(platform.node())}\b", report)
    assert not any("hunter2" in path.read_text() for path in run.iterdir())
    prose = re.sub(r"^(`{3,}).*?^\1$", "", report, flags=re.M | re.S)
    assert "script" in prose and not any(markup in prose for markup in ("<script", "@someone", "[x](y)", "```"))


def test_a_moved_run_is_rendered_again_with_a_plot_and_junit(run):
    moved = run.rename("moved")
    ran = hangbisect("report", moved, "--format", "pytorch", "--plot", "--junit", "junit.xml")
    assert ran.code == 0 and re.findall("^### (.*)", ran.out, re.M) == ["🐛 Describe the bug", "Versions"]
    assert (moved / "report.md").read_text() == ran.out
    assert (moved / "plot.png").read_bytes().startswith(b"\x89PNG")
    suite = ElementTree.parse("junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("1", "1")
    assert SAID in suite.find("testcase/failure").get("message")
