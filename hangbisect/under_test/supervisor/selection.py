"""Which of a machine's processes to observe, and which of them are ranks."""

from __future__ import annotations

import os
import re
from typing import Mapping, NamedTuple, Sequence

from ..os.interface import Task

_GPU_SOFTWARE = re.compile(
    r"/lib(torch\w*|amdhip64|hsa-runtime64|cuda|cudart)[.-][^/]*$|(?i:/(torch_\w+|amdhip64\w*|cudart64\w*)\.dll$)"
)
# For each kind of launcher, the variable with the rank and the one with the number of ranks.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_JOB_VARIABLES = ("MASTER_PORT", "PMIX_NAMESPACE", "SLURM_JOB_ID")
_NUMBER = re.compile("[0-9]{1,6}")
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers a batch script and an interactive shell from here up


class RankIdentity(NamedTuple):
    number: int
    world_size: int | None
    job: str


class Process(NamedTuple):
    task: Task
    environment: Mapping[str, str] = {}
    files: frozenset[str] = frozenset()  # the files that it has mapped
    has_a_gpu: bool = False
    is_readable: bool = True

    @property
    def has_gpu_software(self) -> bool:
        return any(map(_GPU_SOFTWARE.search, self.files))

    @property
    def torch_folder(self) -> str | None:
        names = ("/lib/libtorch_python.so", "/lib/torch_python.dll")
        libraries = (path for path in self.files if path.endswith(names))
        return next((os.path.dirname(os.path.dirname(path)) for path in libraries), None)


def chosen(candidates: Sequence[Process], job: str | None, own_step: str | None) -> list[int]:
    """Return the pids of the candidates that have loaded torch, HIP or CUDA, or that belong to Slurm's `job`."""
    if job is None:
        return [process.task.id for process in candidates if process.has_gpu_software]

    def is_the_jobs(process: Process) -> bool:
        step = process.environment.get("SLURM_STEP_ID", "")
        is_a_task = step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP and step != own_step
        return process.environment.get("SLURM_JOB_ID") == job and (is_a_task or process.has_gpu_software)

    return [process.task.id for process in candidates if is_the_jobs(process)]


def ranks(pythons: Sequence[Process]) -> dict[int, RankIdentity]:
    """Return the rank of each of these processes that is one, by pid. They must be given oldest first.

    A rank's workers inherit its variables, and a wrapper has them too. Of those, the rank is the first with torch.
    """
    started = [process for process in pythons if "LOCAL_RANK" in process.environment] or pythons
    for names in _RANK_VARIABLES:
        pids: dict[RankIdentity, int] = {}
        for process in sorted(started, key=lambda process: not process.has_gpu_software):
            if rank := _rank(process.environment, *names):
                pids.setdefault(rank, process.task.id)
        if pids:
            return {pid: rank for rank, pid in pids.items()}
    return {}


def _rank(environment: Mapping[str, str], number_name: str, size_name: str) -> RankIdentity | None:
    number, size = environment.get(number_name, ""), environment.get(size_name, "")
    if not _NUMBER.fullmatch(number) or size == "1":
        return None
    job = next(filter(None, map(environment.get, _JOB_VARIABLES)), "")
    if _NUMBER.fullmatch(size):
        return RankIdentity(int(number), int(size), job)
    # A batch script has a SLURM_PROCID too, and is no rank.
    return None if number_name == "SLURM_PROCID" else RankIdentity(int(number), None, job)
