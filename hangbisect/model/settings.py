"""What a run is asked to do. All of it is journalled, so that `resume` needs nothing else."""

import math
import re
from typing import Literal

import msgspec

from hangbisect.model import flags
from hangbisect.model.case import Case
from hangbisect.model.errors import UsageError
from hangbisect.under_test.os import shell, starting

DEFAULT_TIMEOUT = 30.0
DEFAULT_SOAK = 1800.0
_SECONDS = (
    "timeout",
    "startup_timeout",
    "slow_after",
    "max_time",
    "recover_timeout",
    "stall_after",
    "stop_after",
    "soak",
)
_POSITIVE = (*_SECONDS, "tries", "max_hangs", "max_runs", "hang_cost")


class Settings(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The options of the commands, under the same names. docs/commands.md says what each does."""

    device: str | None = None
    timeout: float | None = None
    startup_timeout: float | None = None
    slow_after: float | None = None
    env: dict[str, str] = {}
    flags: tuple[tuple[str, str], ...] = ()
    keep: tuple[str, ...] = ()
    python: str | None = None
    launchers: tuple[str, ...] = ()
    setup: str | None = None
    check: bool = False
    tries: int = 1
    hang_cost: float | None = None
    assume_hangs: bool = False
    confirm: bool = True
    shrink: bool = True
    cold: bool = False
    max_hangs: int | None = None
    max_time: float | None = None
    control: str | None = None
    recover: str | None = None
    recover_timeout: float = 60.0
    out: str | None = None
    stall_after: float | None = None
    stop_after: float | None = None
    save_inputs: bool = False
    reuse_process: bool = False
    max_runs: int = 12
    soak: float | None = None
    spares: bool = True

    def __post_init__(self) -> None:
        for name in _POSITIVE:
            value = getattr(self, name)
            if value is not None and not (math.isfinite(value) and value > 0):
                raise UsageError(f"--{name.replace('_', '-')} must be a number above 0, not {value}")
        if self.device is not None and not re.fullmatch(r"cpu|cuda(:[0-9]{1,3})?", self.device):
            raise UsageError(f"--device must be cpu, cuda or cuda:N (on ROCm too), not {self.device!r}")
        for name in self.named_flags:
            if not flags.is_name(name):
                raise UsageError(f"{name!r} is not the name of an environment variable")
        for name, _ in self.flags:
            if flags.is_selector(name):
                raise UsageError(f"--flag {name}: a device selector is never varied; set it with --env")

    @property
    def named_flags(self) -> tuple[str, ...]:
        return (*self.env, *self.keep, *(name for name, _ in self.flags))

    @property
    def options_of_a_trace(self) -> tuple[str, ...]:
        """The command-line options, as typed, that say how a program is run and what counts as its failure."""
        limits = ("timeout", "startup_timeout", "stall_after", "stop_after")
        options = [
            *((name.replace("_", "-"), f"{value:g}") for name in limits if (value := getattr(self, name))),
            *((name, value) for name in ("device", "python", "setup") if (value := getattr(self, name))),
            *(("env", f"{name}={value}") for name, value in self.env.items()),
            *(("flag", f"{name}={value}") for name, value in self.flags),
            *(("keep", name) for name in self.keep),
            *(("launcher", launcher) for launcher in self.launchers),
        ]
        return (*["--check"] * self.check, *(f"--{name}={value}" for name, value in options))

    @property
    def full_timeout(self) -> float:
        return self.timeout or DEFAULT_TIMEOUT

    @property
    def startup_allowance(self) -> float:
        return self.startup_timeout or max(starting.IMPORT_SECONDS, 4 * self.full_timeout)


class Environment(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A Python with a torch, and the launcher to start it behind.

    With no `python`, it is hangbisect's own Python.
    """

    python: str | None = None
    launcher: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        if self.launcher is not None and not self.prefix:
            raise UsageError("--launcher is empty")

    @property
    def prefix(self) -> list[str]:
        try:
            return shell.split(self.launcher or "")
        except ValueError as error:
            raise UsageError(f"--launcher {self.launcher!r}: {error}") from None

    @property
    def title(self) -> str:
        return self.name or " ".join(filter(None, (self.launcher, self.python))) or "this Python"


class Entry(msgspec.Struct, frozen=True):
    name: str
    case: Case


class Job(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    kind: Literal["case", "scan", "doctor", "trace", "fix", "attach", "watch"]
    name: str
    id: str = ""  # distinguishes its files on a remote machine from those of other runs
    entries: tuple[Entry, ...]
    settings: Settings
    environments: tuple[Environment, ...] = msgspec.field(default=(), name="stacks")
    compare: Literal["bisect", "all"] | None = None  # if set, the environments are versions to compare, not workers
    program: tuple[str, ...] = ()  # the command to trace or to watch
    kill: bool = False  # kill a watched program once it is stuck
    pids: tuple[int, ...] = ()  # the processes to attach to
    slurm_job: str | None = None  # the Slurm job to attach to
    function: str | None = None  # the user's function, pickled
    setup: str | None = None  # the text of the --setup file
    # The rest describes the shell that started the run.
    cwd: str = "."
    interpreter: str = ""
    shell_flags: dict[str, str] = {}
    input_bytes: int = 0  # the size of its stdin, if that was a file

    @property
    def loop_seconds(self) -> float:
        """The time allowed for all the loops of one search.

        With no program, `--soak` limits only the first loop.
        """
        soak = self.settings.soak
        return (soak or DEFAULT_SOAK) if self.program else (soak or 0) + DEFAULT_SOAK
