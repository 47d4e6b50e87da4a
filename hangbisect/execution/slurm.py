"""Reaching the nodes of a running Slurm job."""

import re

from hangbisect.model.errors import UsageError
from hangbisect.model.settings import Environment
from hangbisect.under_test.os import shell, starting

_SECONDS = 30.0
_STEP = ("--overlap", "--nodes=1", "--ntasks=1", "--cpu-bind=none", "--mpi=none", "--unbuffered", "--quiet")


def require_a_job_id(job: str) -> None:
    if not re.fullmatch(r"[0-9]{1,10}([_+][0-9]{1,10})?", job):
        raise UsageError(f"--job takes the number of a Slurm job, such as 4217 or 4217_3, not {job!r}")


def nodes_of(job: str, python: str | None) -> tuple[str, list[Environment]]:
    """Return the job id that the job's processes see, and an environment for each of its nodes."""
    listed = _ask("squeue", "--noheader", f"--jobs={job}", "--format=%A %T %N").splitlines()
    if len(listed) != 1:
        raise UsageError(f"--job {job}: " + ("name one task of it, as in 4217_3" if listed else "it has ended"))
    number, state, *nodes = listed[0].split()
    if not nodes:
        raise UsageError(f"--job {job} has no nodes: it is {state.lower()}")

    def on(node: str) -> Environment:
        step = ["srun", f"--jobid={number}", f"--nodelist={node}", "--job-name=hangbisect", *_STEP]
        return Environment(python=python, launcher=shell.join(step), name=node)

    return number, list(map(on, _ask("scontrol", "show", "hostnames", nodes[0]).split()))


def _ask(*argv: str) -> str:
    try:
        status, output = starting.run_bounded(list(argv), _SECONDS)
    except OSError as error:
        raise UsageError(f"--job needs Slurm's {argv[0]}: {error.strerror}") from None
    if status != 0:
        raise UsageError(f"--job: {argv[0]}: {output.strip()[-200:] or f'no answer in {_SECONDS:g} s'}")
    return output
