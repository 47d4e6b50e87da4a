"""JUnit XML: a suite for each environment, and a test for each case."""

import shlex
from xml.etree import ElementTree

from hangbisect.model.outcome import FAILURES
from hangbisect.model.results import Comparison, Result, Trace
from hangbisect.report import findings, formatting, traced


def junit_xml(found: Result | Comparison) -> str:
    """Return the result as JUnit XML, for a CI system to show."""
    root = ElementTree.Element("testsuites", name="hangbisect")
    if isinstance(found, Comparison):
        root.extend([_suite(target.name, target.result) for target in found.targets])
    else:
        root.append(_suite(f"hangbisect {found.command}", found))
    ElementTree.indent(root)
    return formatting.printable(ElementTree.tostring(root, "unicode", xml_declaration=True)) + "\n"


def _add_program(suite: ElementTree.Element, name: str, result: Result, trace: Trace) -> None:
    test = ElementTree.SubElement(
        suite, "testcase", classname=name, name=shlex.join(trace.program) or "running", time="0"
    )
    if result.fix and result.fix.works:
        return
    if trace.verdict in FAILURES:
        failure = ElementTree.SubElement(
            test, "failure", type=trace.verdict, message=f"{trace.verdict}: {traced.headline(trace)}"
        )
        failure.text = "\n".join(f"{label}: {text}" for label, text in traced.details(trace))
    elif trace.verdict != "pass":
        ElementTree.SubElement(test, "skipped", message=result.reason or traced.headline(trace))


def _suite(name: str, result: Result) -> ElementTree.Element:
    suite = ElementTree.Element("testsuite", name=name)
    if result.trace:
        _add_program(suite, name, result, result.trace)
    # The replays of `fix` are failures that it has worked around.
    for row in () if result.fix else (*result.cases, *filter(None, [result.together])):
        test = ElementTree.SubElement(suite, "testcase", classname=name, name=row.name, time=str(row.seconds or 0))
        if row.verdict in FAILURES:
            failure = ElementTree.SubElement(
                test, "failure", type=row.verdict, message=f"{row.verdict}: {row.message}"
            )
            if row.finding is not None:
                finding = result.findings[row.finding]
                said = [*findings.main_lines(finding), *findings.further_lines(finding)]
                lines = (f"{label}: {text}" for label, text in said)
                failure.text = "\n".join([*lines, f"Repro: {finding.repro}", finding.stack])
        elif row.verdict != "pass":
            reason = f"{row.verdict}: {row.message}" if row.verdict else result.reason or "not run"
            ElementTree.SubElement(test, "skipped", message=reason)
    counts = {"tests": "testcase", "failures": "*/failure", "skipped": "*/skipped"}
    suite.attrib |= {key: str(len(suite.findall(path))) for key, path in counts.items()} | {"errors": "0"}
    return suite
