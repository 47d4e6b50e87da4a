"""`attach`: look at running processes, on all their machines at once, and say what is stuck."""

import contextlib
import functools
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hangbisect.commands.steps import looking
from hangbisect.commands.steps.draft import ResultDraft
from hangbisect.diagnosis import live_verdict
from hangbisect.execution.connection import Connection
from hangbisect.execution.context import RunContext
from hangbisect.execution.link import LinkLost
from hangbisect.model.errors import Untestable
from hangbisect.model.machine import Machine
from hangbisect.model.results import Stall, Trace
from hangbisect.model.settings import Environment
from hangbisect.under_test.common.protocol import Observe, Observed
from hangbisect.under_test.os import shell

_MOST_NAMED = 3


class _Answer(NamedTuple):
    environment: Environment
    system: Machine
    look: Observed


def attach(draft: ResultDraft) -> None:
    run = draft.run
    run.observer.note(f"Looking for {run.settings.full_timeout:g} s. The processes are left as they are.")
    answers, unanswered = _look_everywhere(run)
    if not answers:
        raise Untestable(_no_answer(unanswered))
    draft.machine = looking.as_the_processes_have_it(answers[0].system, None)
    if any(answer.look.snapshot.processes for answer in answers):
        _judge(draft, answers, is_all=not unanswered)
    elif not unanswered:
        raise Untestable(_no_process(run, answers))
    if unanswered:
        draft.trace = _with_unanswered(draft.trace, unanswered)


def _look_everywhere(run: RunContext) -> tuple[list[_Answer], dict[str, str]]:
    """Observe every machine at once. Return the answers, and for each machine that gave none, the reason."""
    job = run.job
    outcomes: dict[int, _Answer | LinkLost] = {}

    def look(index: int, environment: Environment) -> None:
        with contextlib.closing(Connection(run, index, environment)) as connection:
            names = sorted(connection.flag_names)
            try:
                seen = connection.ask(Observe(list(job.pids), run.settings.full_timeout, job.slurm_job, names))
                outcomes[index] = _Answer(environment, connection.system, seen)
            except LinkLost as lost:
                outcomes[index] = lost

    run.at_once(functools.partial(look, *numbered) for numbered in enumerate(job.environments))
    in_order = [(environment, outcomes[index]) for index, environment in enumerate(job.environments)]
    answers = [outcome for _, outcome in in_order if isinstance(outcome, _Answer)]
    return answers, {place.title: str(lost) for place, lost in in_order if isinstance(lost, LinkLost)}


def _judge(draft: ResultDraft, answers: Sequence[_Answer], *, is_all: bool) -> None:
    verdict = live_verdict.judge([answer.look for answer in answers])
    own = next(answer for answer in answers if answer.look.host == verdict.host and answer.look.snapshot.processes)
    draft.machine = looking.as_the_processes_have_it(own.system, own.look)
    refusal = _refusal(draft.run, answers)
    if is_all and (blindness := refusal or verdict.stall.stacks_problem) and _is_blind(verdict.stall):
        raise Untestable(blindness)
    notes = [f"{sentence.capitalize()}." for sentence in _missing(answers)]
    if len(answers) > 1:
        empty = [answer.look.host for answer in answers if not answer.look.snapshot.processes]
        notes += [f"No process was found on {_some_of(empty)}."] if empty else []
        notes += _other_logs(answers, own)
    looking.show(draft, verdict, own.look, [*filter(None, [refusal]), *notes])


def _is_blind(stall: Stall) -> bool:
    has_stacks = any(thread.python for process in stall.processes for thread in process.threads)
    return not has_stacks and not stall.queues and stall.state != "stuck"


def _refusal(run: RunContext, answers: Sequence[_Answer]) -> str | None:
    """If we may not read the processes, return a message with a command that may, such as one under sudo."""
    closed = [motion.pid for answer in answers for motion in answer.look.motion if not motion.is_readable]
    if not closed:
        return None
    problem = f"there is no right to read process {_some_of(list(map(str, closed)))}"
    if answers[0].system.is_windows:
        return f"{problem}. Run this again in a terminal that was started as administrator"
    pids = [str(pid) for pid in run.job.pids or dict.fromkeys(closed)]
    python = ["--python", run.settings.python] if run.settings.python else []
    if launchers := [answer.environment for answer in answers if answer.environment.launcher]:
        with_rights = (
            word for place in launchers for word in ("--launcher", shell.join(_with_rights(place.prefix)))
        )
        command = ["hangbisect", "attach", *with_rights, *python, *pids]
    else:
        command = ["sudo", "-E", sys.executable, "-m", "hangbisect", "attach", *python, *pids]
    return f"{problem}. Run: {shell.join(command)}"


def _with_rights(launcher: Sequence[str]) -> list[str]:
    if launcher[0] in ("docker", "podman") and launcher[1:2] == ["exec"]:
        return [*launcher[:2], "--privileged", "--user=root", *launcher[2:]]
    return [*launcher, "sudo"]


def _other_logs(answers: Sequence[_Answer], own: _Answer) -> list[str]:
    """Return a note for the first few other machines whose GPU driver has logged something."""
    logs = {answer.look.host: answer.look.kernel_log for answer in answers if answer.look.host != own.look.host}
    notes = [f"The kernel of {host} logged: {log.lines[-1]}" for host, log in logs.items() if log and log.lines]
    return notes[:_MOST_NAMED]


def _with_unanswered(trace: Trace | None, unanswered: Mapping[str, str]) -> Trace:
    """Return the trace as a hang: a machine that does not answer is the likeliest cause of the others' wait."""
    trace = trace or Trace(program=(), verdict=None)
    seen = trace.stall or Stall("no process was found on the other machines", None, ())
    summary = f"{_some_of(list(unanswered))} did not answer; {seen.summary}"
    stall = replace(seen, summary=summary, state="stuck", unanswered=dict(unanswered))
    return replace(trace, verdict="hang", stall=stall)


def _no_answer(unanswered: Mapping[str, str]) -> str:
    reasons = [f"{name} did not answer: {why}" for name, why in unanswered.items()]
    return "; ".join(reasons[:_MOST_NAMED])


def _missing(answers: Sequence[_Answer]) -> list[str]:
    """Say which of the given processes are on none of the machines, and which have ended."""
    absent = [str(pid) for pid in answers[0].look.absent if all(pid in answer.look.absent for answer in answers)]
    ended = [str(pid) for answer in answers for pid in answer.look.ended]
    sentences = [(absent, "there is no process {}"), (ended, "process {} has ended")]
    return [sentence.format(_some_of(pids)) for pids, sentence in sentences if pids]


def _no_process(run: RunContext, answers: Sequence[_Answer]) -> str:
    if run.job.pids:
        return "; ".join(_missing(answers)) or "those processes are hangbisect's own"
    if run.job.slurm_job:
        return f"no process of this user belongs to job {run.job.slurm_job}"
    return "no process of this user has loaded torch, HIP or CUDA. Give a PID"


def _some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
