"""From a case to a running probe on one stack: its script, environment and deadlines, forked or cold."""

from collections.abc import Mapping

from msgspec.structs import replace

from hangbisect.case import Case
from hangbisect.isolate.link import Message
from hangbisect.isolate.verdict import Expectation, Observation, judge
from hangbisect.machine import flags
from hangbisect.ops import foreign
from hangbisect.ops.aten import ATEN
from hangbisect.ops.catalogue import describe
from hangbisect.ops.control import CONTROL, render_control
from hangbisect.ops.foreign import is_foreign
from hangbisect.ops.script import render
from hangbisect.ops.spec import Scene
from hangbisect.outcome import STARTUP_PHASES
from hangbisect.pipeline.connection import Connection
from hangbisect.pipeline.run import Progress

_CLOCKS = {**dict.fromkeys(STARTUP_PHASES, "start-up"), "check": "check", "exit": "exit"}
# A healthy torch takes about a second to exit, and a reference on a slow CPU can take a minute.
_LEAST_EXIT_SECONDS = 5.0
_LEAST_CHECK_SECONDS = 300.0


def script_of(case: Case, scene: Scene) -> str:
    if is_foreign(case):
        return foreign.render_foreign(case, scene)
    return render_control(case, scene) if case.op == CONTROL else render(case, scene)


def control_case(command: str | None, env: Mapping[str, str]) -> Case:
    if command is None:
        return Case(CONTROL, {}, {}, dict(env))
    return replace(foreign.foreign_case(foreign.RUN, {}, {}, command=["sh", "-c", command]), env=dict(env))


def environment(connection: Connection, env: Mapping[str, str]) -> dict[str, str | None]:
    """A flag is set only if the case sets it. A launcher's choice of GPU stays as it is."""
    return {name: None for name in connection.names if not flags.is_selector(name)} | dict(env)


def launch(
    connection: Connection, case: Case, scene: Scene, *, entry: int | None, deadline: float, fork: bool
) -> tuple[int, Observation]:
    run, settings = connection.run, connection.run.settings
    timeout, history = settings.full_timeout, run.journal.history
    traced = [part for part in case.parts if part.op == ATEN.name]
    expected = Expectation(
        timeout,
        deadline,
        settings.slow_after if entry is not None else None,
        foreign=is_foreign(case),
        invented_inputs=bool(traced),
        traced_error=next((part.params["error"] for part in traced if "error" in part.params), None),
    )
    running = "the control" if entry is None else describe(case)

    def waiting(progress: Message) -> None:
        if progress:
            run.observer.progress(Progress(run.launched, history.failures, run.best, running, **progress))

    run.observer.progress(Progress(run.launched, history.failures, run.best, running))
    request = {
        "verb": "script",
        "waiting": waiting,
        "script": script_of(case, scene),
        "env": environment(connection, case.env),
        "fork": fork,
        "steps": len(case.steps),
        "clocks": _CLOCKS,
        "limits": {
            "start-up": settings.startup_allowance,
            "work": deadline,
            "check": max(timeout, _LEAST_CHECK_SECONDS),
            "exit": max(timeout, _LEAST_EXIT_SECONDS),
        },
    }
    return connection.probe(case, entry, deadline, request, lambda seen: judge(seen, expected))
