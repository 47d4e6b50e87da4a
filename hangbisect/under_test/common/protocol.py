"""Every message between hangbisect and a supervisor. On the wire each is one marked line of JSON."""

from __future__ import annotations

import base64
import json
import zlib
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

Answer = TypeVar("Answer")
# The clock that each phase runs on, unless it is "work".
CLOCKS = {**dict.fromkeys(("start", "import", "setup", "init"), "start-up"), "check": "check", "exit": "exit"}
# A wait in which something gets somewhere may last this many times its whole limit.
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


@dataclass(frozen=True)
class ProcessStacks:
    pid: int
    rank: int | None = None
    role: str = ""
    state: str = ""
    parent: int = 0
    name: str = ""
    threads: tuple[ThreadStack, ...] = ()


@dataclass(frozen=True)
class Snapshot:
    processes: tuple[ProcessStacks, ...] = ()  # parents first
    problem: str = ""  # why native stacks are missing
    silent_for: float = 0.0  # for a traced program: since any of its processes last ended an op


@dataclass(frozen=True)
class ProcessState:
    pid: int
    born: int
    state: str
    wchan: str | None


@dataclass(frozen=True)
class KernelLines:
    source: str | None
    lines: tuple[str, ...] = ()
    problem: str = ""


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
    """The account of one script's or program's run."""

    status: int | None = None  # the exit code, or minus the signal. None if it had to be stopped
    stopped_for: StopCause | None = None
    progress: str = ""  # what it was still doing when it was stopped at the end of our patience
    stuck_op: tuple[int, int] | None = None  # the pid, and the op's number in its ring
    phase: str = "op"
    limit: float = 0.0  # that it was held to, in its last phase
    step: int | None = None
    imported: bool = False
    forked: bool = False
    shared: bool = False
    seconds: float = 0.0
    wall: float = 0.0
    op_seconds: float | None = None
    facts: str = "{}"  # JSON, as the control printed it
    stderr: str = ""  # its end
    stdout: str = ""  # the end of a program's, since `2>&1` sends errors there
    left_running: tuple[int, ...] = ()  # a program's processes that were still alive at the end, and that we killed
    process: ProcessState | None = None
    survivor: ProcessState | None = None
    snapshot: Snapshot | None = None
    oom_killed: bool = False
    kernel_log: KernelLines | None = None
    refusal: str = ""  # why it could not be started


# Notices, which the supervisor sends while a request is under way.


@dataclass(frozen=True)
class Alive:
    pass


@dataclass(frozen=True)
class Tick:
    phase: str
    spent: float
    limit: float


@dataclass(frozen=True)
class MoreTime:
    progress: str
    bound: float


@dataclass(frozen=True)
class Output:
    stream: int  # 1 or 2
    packed: str


@dataclass(frozen=True)
class Standing:
    """Where a program that goes on stands, after a silence or at Ctrl-C."""

    snapshot: Snapshot
    files: dict[str, str]  # the tracer's rings and events just then, packed


@dataclass(frozen=True)
class Alarm:
    """The tracer has found a bad value."""

    words: str


# Requests.


class Request(Generic[Answer]):
    pass


@dataclass(frozen=True)
class Hello(Request[Greeting]):
    cwd: str
    names: list[str]  # of the environment variables to report
    sampler: str | None  # where py-spy is on our machine


@dataclass(frozen=True)
class StartHost(Request[Done]):
    env: dict[str, str | None]
    preload: bool
    limit: float


@dataclass(frozen=True)
class RunScript(Request[Observation]):
    opening: str
    work: str
    env: dict[str, str | None]
    limits: dict[str, float]  # for each clock
    whole_timeout: float  # of which the limit for "work" may be only a part
    fork: bool = False
    share: bool = False
    steps: int = 0
    files: dict[str, str] = field(default_factory=dict)  # to lie beside it: names, and digests given to PutFile


@dataclass(frozen=True)
class RunProgram(Request[Observation]):
    argv: list[str]
    env: dict[str, str | None]
    folder: str  # where the tracer records
    tracer: dict[str, Any]  # the fields of trace_files.Config. With none, nothing of ours enters the program
    timeout: float
    startup: float
    stall_after: float | None = None
    stop_after: float | None = None
    stdin_and_stdout: list[int] | None = None  # inherited descriptors. Without them, stdout comes as Output
    files: dict[str, str] = field(default_factory=dict)  # paths that have to exist, and digests
    under_own_python: bool = False  # `python` in the command, and on its PATH, is the supervisor's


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
class ReadOldLog(Request[KernelLines]):
    since: float
    boot_id: str


@dataclass(frozen=True)
class Interrupt:
    """Passes Ctrl-C to a traced program, which is killed after `grace` seconds if that is given. No answer."""

    grace: float | None


ANSWERS = (Done, Greeting, Found, Files, Chunk, Observation, KernelLines)
NOTICES = (Alive, Tick, MoreTime, Output, Standing, Alarm)
REQUESTS = (*Request.__subclasses__(), Interrupt)


def encode(message: Any) -> bytes:
    return json.dumps([type(message).__name__, message], default=vars).encode()


def pack(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode()


def unpack(packed: str) -> bytes:
    return zlib.decompress(base64.b64decode(packed))
