"""From a case to a running probe on one stack: its script, environment and deadlines, forked or cold."""

from collections.abc import Mapping

from msgspec.structs import replace

from hangbisect.case import Case
from hangbisect.machine import flags
from hangbisect.ops.aten import ATEN
from hangbisect.ops.spec import Scene
from hangbisect.outcome import STARTUP_PHASES
from hangbisect.probing.link import Message
from hangbisect.probing.verdict import Expectation, Observation, judge
from hangbisect.scripts import user_code
from hangbisect.scripts.control import CONTROL
from hangbisect.scripts.kinds import describe, kind_of, script_of
from hangbisect.workflows.connection import Connection
from hangbisect.workflows.run import Progress

_CLOCKS = {**dict.fromkeys(STARTUP_PHASES, "start-up"), "check": "check", "exit": "exit"}
# A healthy torch takes about a second to exit, and a reference on a slow CPU can take a minute.
_LEAST_EXIT_SECONDS = 5.0
_LEAST_CHECK_SECONDS = 300.0


def control_case(command: str | None, env: Mapping[str, str]) -> Case:
    if command is None:
        return Case(CONTROL, {}, {}, dict(env))
    return replace(user_code.user_case(user_code.RUN, {}, {}, command=["sh", "-c", command]), env=dict(env))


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
        foreign=kind_of(case).judged_by_exit_code,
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
        "script": script_of(case, scene).text,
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
