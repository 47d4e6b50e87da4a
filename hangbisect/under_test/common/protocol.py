"""Every message between hangbisect and a supervisor. Each is JSON; `framing.py` carries the supervisor's."""

from __future__ import annotations

import base64
import json
import zlib
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, Mapping, NamedTuple, TypeVar

from .gpu_state import GpuState
from .motion import ProcessMotion
from .secrets import Encoded

Answer = TypeVar("Answer")
# The clock that each phase runs on, unless it is "work".
CLOCKS = {**dict.fromkeys(("start", "import", "setup", "init"), "start-up"), "check": "check", "exit": "exit"}
# A wait that shows signs of progress may last this many times its full limit.
PATIENCE = 10
StopCause = Literal["deadline", "op", "collective", "silence", "time", "user"]


@dataclass(frozen=True)
class ThreadStack:
    name: str
    python: tuple[str, ...] = ()  # `path:line in function`, innermost first
    native: tuple[str, ...] = ()  # `symbol (library)`, innermost first, as far out as Python's frames
    ident: int | None = None  # as threading.get_ident() gives it
    state: str = ""
    wchan: str | None = None
    lock_file: str | None = None  # the file lock that it waits for
    lock_holder: int | None = None  # the pid that holds that lock
    is_at_a_lock: bool = False  # its line takes one. This is set only where there is no `wchan`


@dataclass(frozen=True)
class ProcessStacks:
    pid: int
    rank: int | None = None
    role: str = ""
    state: str = ""
    parent: int = 0
    name: str = ""
    threads: tuple[ThreadStack, ...] = ()
    host: str | None = None  # under `attach` and `watch`


@dataclass(frozen=True)
class Snapshot:
    processes: tuple[ProcessStacks, ...] = ()  # parents first
    problem: str = ""  # why native stacks are missing
    silent_for: float = 0.0  # for a traced program: seconds since any of its processes last finished an op
    gpu: GpuState | None = None


@dataclass(frozen=True)
class ProcessState:
    """A process as the system showed it. `born` distinguishes it from a later process with the same pid."""

    pid: int
    born: int
    state: str
    wchan: str | None


@dataclass(frozen=True)
class KernelLog:
    """The GPU driver's log lines.

    `problem` says why no log could be read, or else why the lines may be unreliable.
    """

    source: str | None
    lines: tuple[str, ...] = ()
    problem: str = ""


@dataclass(frozen=True)
class LoopCount:
    """How far a script's loop has got."""

    repeats: int  # how many were begun
    seconds: float  # until the last of them began
    # Bytes of memory and numbers of handles, by name: after the first repeat, and when they were last read.
    held_at_first: dict[str, int] = field(default_factory=dict)
    held_at_last: dict[str, int] = field(default_factory=dict)
    slowest: int = 1  # the number of the repeat that took longest


class SpareKind(NamedTuple):
    """How a spare process is started, before its script is known."""

    variables: str  # the environment variables to set and unset, as JSON so that a kind can be a key
    preload: bool  # it imports torch
    fork: bool = False
    opening: str = ""  # a script's opening, run in advance. If empty, the script runs its own

    @classmethod
    def of(cls, env: Mapping[str, str | None], *, preload: bool) -> SpareKind:
        return cls(json.dumps(env, sort_keys=True), preload)


# Answers. Each request gets one.


@dataclass(frozen=True)
class Done:
    refusal: str = ""  # why it was not done


@dataclass(frozen=True)
class Greeting:
    system: dict[str, Any]
    boot_id: str
    env: dict[str, str]
    lasting_folder: str = ""  # a temporary folder that outlives a reboot
    cores: int = 1


@dataclass(frozen=True)
class Found:
    process: ProcessState | None


@dataclass(frozen=True)
class Files:
    sizes: dict[str, int]


@dataclass(frozen=True)
class Chunk:
    packed: str  # see `pack`


@dataclass(frozen=True)
class Observation:
    """What was seen in one run of a script or a program."""

    status: int | None = None  # the exit code, or minus the signal. None if it had to be stopped
    stopped_for: StopCause | None = None
    progress: str = ""  # the sign of progress that it still showed when its extra time ran out
    stuck_op: tuple[int, int] | None = None  # the pid, and the op's number in its ring
    phase: str = "op"
    limit: float = 0.0  # the time limit that applied in its last phase
    step: int | None = None
    count: LoopCount | None = None
    imported: bool = False
    forked: bool = False
    shared: bool = False
    spare: bool = False
    alone: bool = True
    start_up: float | None = None  # seconds until its own lines began, if its process was started for it
    seconds: float = 0.0
    wall: float = 0.0
    op_seconds: float | None = None
    facts: str = "{}"  # JSON, as the control printed it
    stderr: str = ""  # only the end of it
    stdout: str = ""  # the end of a program's stdout, since `2>&1` sends errors there
    left_running: tuple[int, ...] = ()  # a program's processes that were still alive at the end, and that we killed
    process: ProcessState | None = None
    survivor: ProcessState | None = None
    snapshot: Snapshot | None = None
    oom_killed: bool = False
    kernel_log: KernelLog | None = None
    refusal: str = ""  # why it could not be started or recorded, as a sentence for the user


@dataclass(frozen=True)
class Observed:
    """The answer to `Observe`: a final snapshot of the processes, and their activity until then."""

    host: str
    snapshot: Snapshot = Snapshot()
    motion: tuple[ProcessMotion, ...] = ()
    seconds: float = 0.0
    left_out: int = 0  # how many processes did not fit in the snapshot
    torch: dict[str, str] = field(default_factory=dict)  # the versions of the torch that they have loaded
    # Their values of the environment variables that were asked for.
    env: dict[str, str] = field(default_factory=dict)
    kernel_log: KernelLog | None = None
    absent: tuple[int, ...] = ()  # the requested pids that do not exist
    ended: tuple[int, ...] = ()  # the requested pids that were zombies, or ended while observed


# Notices, which the supervisor sends while a request is under way.


@dataclass(frozen=True)
class Alive:
    is_idle: bool = False  # it has no request, not even a partly received one


@dataclass(frozen=True)
class Tick:
    phase: str
    spent: float
    limit: float
    count: LoopCount | None = None


@dataclass(frozen=True)
class MoreTime:
    progress: str
    bound: float


@dataclass(frozen=True)
class Output:
    stream: int  # 1 or 2
    packed: str


@dataclass(frozen=True)
class StatusReport:
    """What a program that is still running is doing. It is sent after a silence or at Ctrl-C."""

    snapshot: Snapshot
    files: dict[str, str]  # the tracer's rings and events at that moment, packed


@dataclass(frozen=True)
class Alarm:
    """The tracer has found a bad value."""

    message: str


# Requests.


class Request(Generic[Answer]):
    pass


@dataclass(frozen=True)
class Hello(Request[Greeting]):
    cwd: str
    names: list[str]  # the environment variables to report
    sampler: str | None  # where py-spy is on our machine


@dataclass(frozen=True)
class StartHost(Request[Done]):
    env: dict[str, str | None]
    preload: bool
    # Seconds to wait. With None the host loads in the background, and a later such request waits for it.
    limit: float | None


@dataclass(frozen=True)
class StartHostForWorkarounds(Request[Done]):
    """Load a second host in the background, which also imports the parts of torch that a workaround needs."""

    env: dict[str, str | None]


@dataclass(frozen=True)
class RunScript(Request[Observation]):
    opening: str
    work: str
    env: dict[str, str | None]
    limits: dict[str, float]  # for each clock
    whole_timeout: float  # the full timeout, which the limit for "work" may be shorter than
    fork: bool = False
    share: bool = False
    # How many of each kind to keep from now on. With None, none is started.
    spares: list[tuple[SpareKind, int]] | None = None
    takes: SpareKind | None = None  # the kind of spare that it may run in
    may_linger: bool = False  # once a spare has run it, the next script need not wait for that spare to exit
    has_workaround: bool = False  # so that a fork is best taken from the host for workarounds
    steps: int = 0
    loop_seconds: float = 0.0  # for this long, each repeat of a loop has a deadline of its own
    # To put beside the script: names, and digests given to PutFile.
    files: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class EndSpares(Request[Found]):
    pass


@dataclass(frozen=True)
class RunProgram(Request[Observation]):
    argv: list[str]
    env: dict[str, str | None]
    folder: str  # where the tracer records
    # The fields of trace_files.Config. If empty, or with `only_setup`, the program is untraced.
    tracer: dict[str, Any]
    timeout: float
    startup: float
    stall_after: float | None = None
    stop_after: float | None = None
    stdin_and_stdout: list[int] | None = None  # see `Starting.shared_streams`. Without them it has no input
    files: dict[str, str] = field(default_factory=dict)  # paths that have to exist, and digests
    under_own_python: bool = False  # `python` in the command, and on its PATH, is the supervisor's

    @property
    def is_traced(self) -> bool:
        return bool(self.tracer) and not self.tracer.get("only_setup")


@dataclass(frozen=True)
class Observe(Request[Observed]):
    """Sample running processes and their descendants for a time, and leave them as they are."""

    pids: list[int]  # if empty: the processes of `job`, or else this user's that have loaded torch, HIP or CUDA
    seconds: float
    job: str | None = None  # a Slurm job's number
    names: list[str] = field(default_factory=list)  # the environment variables to report
    closely: bool = True  # sample often enough to see GPU-bound work leave its wait
    # Also take native stacks, which pauses each process for a moment, and read the kernel's log.
    in_full: bool = True


@dataclass(frozen=True)
class PutFile(Request[Done]):
    digest: str
    offset: int
    packed: str


@dataclass(frozen=True)
class ListFolder(Request[Files]):
    path: str


@dataclass(frozen=True)
class GetChunk(Request[Chunk]):
    path: str
    offset: int
    size: int


@dataclass(frozen=True)
class RemoveFolder(Request[Done]):
    path: str


@dataclass(frozen=True)
class FindProcess(Request[Found]):
    pid: int


@dataclass(frozen=True)
class ReadOldLog(Request[KernelLog]):
    since: float
    boot_id: str


@dataclass(frozen=True)
class Interrupt:
    """Passes Ctrl-C to a traced program, which is killed after `grace` seconds if that is given. No answer."""

    grace: float | None


@dataclass(frozen=True)
class AnswerAgain:
    """Asks for the last answer once more, since it was damaged on its way."""


ANSWERS = (Done, Greeting, Found, Files, Chunk, Observation, Observed, KernelLog)
NOTICES = (Alive, Tick, MoreTime, Output, StatusReport, Alarm)
REQUESTS = (*Request.__subclasses__(), Interrupt, AnswerAgain)


def encode(message: Any) -> bytes:
    return json.dumps([type(message).__name__, message], default=vars).encode()


def pack(data: bytes) -> str:
    return Encoded(base64.b64encode(zlib.compress(data, 1)).decode())


def unpack(packed: str) -> bytes:
    return zlib.decompress(base64.b64decode(packed))
