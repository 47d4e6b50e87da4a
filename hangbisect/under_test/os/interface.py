"""What hangbisect asks of an operating system. Each system has a package with one module for each protocol here.

No call waits without a bound, unless it says so.
"""

from __future__ import annotations

import mmap
import os
import subprocess
from typing import (
    IO,
    Any,
    Callable,
    Collection,
    ContextManager,
    Iterable,
    Literal,
    Mapping,
    NamedTuple,
    Protocol,
    Sequence,
)

from ..common.gpu_state import CardState
from ..common.protocol import KernelLog, ProcessState

Wakeup = int  # something that `ParentPipes.wait` can wait for. It is opaque outside each system's package
STDOUT, STDERR = 1, 2
ATOMIC_WRITE = 4096


class Task(NamedTuple):
    """A process or a thread, at one moment."""

    id: int
    name: str
    state: str  # in the system's own terms, for reports
    parent: int
    born: int  # in the ticks of `Processes.ticks_at`
    cpu_ticks: int
    ended_children: int  # a count that grows whenever a child of its process ends
    is_paused: bool


class IoCounts(NamedTuple):
    written: int  # bytes, to any destination
    written_to_disks: int
    reads: int  # the number of read calls


PauseEffect = Literal["none", "ends a wait early", "cuts a transfer short"]


class ThreadCounts(NamedTuple):
    """Totals that grow only while the thread runs."""

    cpu_seconds: float = 0.0
    sleeps: int = 0
    page_faults: int = 0
    reads: int = 0  # the number of read calls
    written: int = 0  # bytes


class OpenFile(NamedTuple):
    path: str
    size: int
    kind: Literal["standard output", "file", "other"]  # standard error counts as standard output


class AwaitedLock(NamedTuple):
    path: str
    holder: int | None  # a pid


class ParentGone(BaseException):
    """Raised when hangbisect has closed the connection or ended the supervisor, so nothing may be left running."""


class ForkServerGone(Exception):
    """Raised if the fork server died before any of the script had run."""


class Disk(Protocol):
    """Files that survive a power cut, and file locks."""

    LASTING_FOLDER: str  # a temporary folder that outlives a reboot
    BINARY: int  # the flag for `os.open` that keeps line ends as they are

    def open_to_append(self, path: str, flags: int) -> int:
        """Open a file so that no two processes' writes overlap. It is an `opener` for `open`."""

    def try_lock(self, fd: int) -> bool:
        """Lock the file until it is closed. Return False if another process has it."""

    def sync_data(self, fd: int) -> None:
        """Write the file's contents to the disk."""

    def sync_folder(self, path: str | os.PathLike[str]) -> None:
        """Write the folder's new names to the disk, where its file system can."""

    def reserve(self, fd: int, size: int) -> None:
        """Grow the file to `size` with real blocks, so that no later write can fail. Raise OSError if full."""


class Descriptors(Protocol):
    """Files that we hold open inside the user's program, which may close every descriptor and reuse the numbers."""

    def map_file(self, fd: int, size: int) -> mmap.mmap:
        """Map the file for writing, keeping no descriptor."""

    def copy_out_of_reach(self, fd: int) -> int:
        """Return a copy of the descriptor, with a number that the program will not be given."""

    def is_free_or_same(self, fd: int, file: os.stat_result) -> bool:
        """Return whether this number is closed, or still belongs to that file."""


class Shell(Protocol):
    """Command lines as the user types them."""

    def join(self, words: Sequence[str], env: Mapping[str, str] | None = None) -> str:
        """Return a line that runs exactly these words, with those variables set."""

    def words_for(self, program: Literal["hangbisect", "python"]) -> list[str]:
        """Return the words that the user types to start our `hangbisect` or our `python`."""

    def is_a_program(self, word: str) -> bool:
        """Return whether a command may begin with this word: a program on the PATH, or a file that can be run."""

    def split(self, line: str) -> list[str]:
        """Return the words of a line. Raise ValueError if a quote is left open."""

    def with_words_changed(self, line: str, change: Callable[[str], str]) -> str:
        """Return a line made by `join`, with `change` applied to each word and value that needed quotes."""


class ThisProcess(Protocol):
    """Hooks and settings that apply to the calling process itself."""

    @property
    def STACK_REQUEST(self) -> int:
        """The signal that asks for a stack dump, or 0 on a system that uses none."""

    def before_fork(self, function: Callable[[], object]) -> None:
        """Call the function before each fork, on a system that has forks."""

    def after_fork_in_child(self, function: Callable[[], object]) -> None:
        """Call the function in the child of each fork, on a system that has forks."""

    def before_exec_ends_us(self, function: Callable[[], object]) -> None:
        """Call the function before each `os.exec*`, on a system where that starts a process and ends this one."""

    def allow_sampling_by(self, supervisor: int) -> None:
        """Let the helpers of the supervisor with this pid read this process's stacks."""

    def dump_stacks_on_request(self, fd: int) -> None:
        """Answer `Processes.request_stack_dump` by writing every thread's Python stack to the file."""

    def on_signal_sent(self, function: Callable[[int, int], object]) -> None:
        """Call `function(target, signal)` before Python code sends a signal.

        `target` is a pid, or a negated group id.
        """

    def on_child_failed(self, function: Callable[[int, int], object]) -> None:
        """Call the function with the pid and exit status of each child that Python code finds to have failed."""

    def save_exit_code(self, path: str) -> None:
        """Write this process's exit code to the file as one byte when it exits, where the system can."""

    def allow_escape_codes(self, fd: int) -> None:
        """If this output is a terminal, make it obey ANSI escape codes."""

    def write_as_to_a_console(self) -> None:
        """Give Python's outputs a console's encoding and buffering, if they are pipes that stand in for one."""

    def stop_signals(self) -> dict[int, Literal["ctrl-c", "termination"]]:
        """Return the signals that ask us to stop, and what each means."""


class Processes(Protocol):
    """Inspects any process, whoever started it. One that is gone or unreadable gives an empty answer."""

    def find(self, pid: int) -> Task | None:
        """Return the process with this pid, or None."""

    def of_this_user(self) -> list[Task]:
        """Return the processes of our own user."""

    def may_read(self, pid: int) -> bool:
        """Return False if we lack the right to read the process's memory. This call may block."""

    def mapped_files(self, pid: int) -> frozenset[str]:
        """Return the paths of the files that the process has mapped, with forward slashes. This call may block."""

    def waits_without_limit(self, pid: int, thread: int) -> bool:
        """Return whether the thread is known to wait for a lock, an event or a condition with no timeout."""

    def effect_of_a_pause(self, pid: int) -> PauseEffect:
        """Return the worst that a sampler's pause would do to the calls that its threads are blocked in."""

    def handles_termination(self, pid: int) -> bool:
        """Return whether the process has a handler for the request to end (SIGTERM), as a service does."""

    def thread_with_ident(self, pid: int, ident: int) -> int | None:
        """Return the OS id of the thread whose `threading.get_ident` is `ident`. This call may block."""

    def stack_memory(self, pid: int, idents: Mapping[int, int], size: int) -> dict[int, bytes]:
        """Return the outermost `size` bytes of each thread's stack, given its id and ident. It may block."""

    def thread_counts(self, pid: int) -> dict[int, ThreadCounts]:
        """Return the counts of each of the process's threads, by thread id."""

    def descendants(self, pid: int) -> list[Task]:
        """Return the process's live descendants, parents first."""

    def threads(self, pid: int) -> list[Task]:
        """Return the process's live threads, the main one first."""

    def state_of(self, pid: int) -> ProcessState | None:
        """Return the state of the process's most stuck thread (one in a driver, if any), or None once ended."""

    def most_stuck(self, pids: Iterable[int]) -> ProcessState | None:
        """Return the state of one of these processes that is stuck in a driver, or else of the first."""

    def wait_channel(self, pid: int, thread: int) -> str | None:
        """Return the name of the place in the kernel where the thread waits."""

    def waits_for_a_child(self, pid: int, thread: int) -> bool:
        """Return whether the thread is waiting for a child process, or for one's output."""

    def awaited_lock(self, pid: int, thread: int) -> AwaitedLock | None:
        """Return the file whose lock the thread is blocked on."""

    def io_counts(self, pid: int, thread: int | None = None) -> IoCounts:
        """Return the I/O counts of one thread, or of the process and its ended children."""

    def resources(self, pid: int) -> dict[str, int]:
        """Return the process's "memory" in bytes and the number of its "handles", or {} if it has ended."""

    def open_files(self, pid: int) -> list[OpenFile]:
        """Return the files that the process has open, apart from its standard input."""

    def open_gpu_device(self, pid: int) -> str | None:
        """Return the name of a GPU device that the process has open or, on Windows, of its GPU runtime."""

    def has_unmapped(self, pid: int, name: str) -> bool:
        """Return True if the process's memory map is readable and lists no file of that name."""

    def environment(self, pid: int) -> dict[str, str]:
        """Return the environment variables that the process was started with."""

    def ticks_at(self, moment: float) -> int:
        """Convert a reading of `time.monotonic` to the clock of `Task.born`."""

    def request_stack_dump(self, pid: int) -> None:
        """Ask a process that has called `dump_stacks_on_request` for its stacks. It keeps running."""


class Child(Protocol):
    """A process that we started, and all that it starts in turn. None of them can escape."""

    pid: int
    forked: bool
    output_paths: Collection[str]  # the outputs that we read, as `Processes.open_files` names them

    def poll(self) -> int | None:
        """Return the first process's exit status, or None while it runs."""

    def processes(self) -> list[Task]:
        """Return the processes that are alive, parents first."""

    def wakeups(self, *, for_output: bool) -> list[Wakeup]:
        """Return what to wait for, to wake when the first process ends and, if asked, when there is output."""

    def read_output(self) -> list[tuple[int, bytes]]:
        """Return the output that has come, each piece with STDOUT or STDERR. It does not wait."""

    def end_of_stdout_file(self, size: int) -> bytes:
        """Return the last bytes of the child's stdout, if that is a file of the user's and so bypasses us."""

    def interrupt(self) -> None:
        """Send Ctrl-C to the processes."""

    def abort(self, pid: int) -> None:
        """End one of the processes so that faulthandler prints its stacks, and no core file is left."""

    def kill(self) -> ProcessState | None:
        """Kill all of the processes. Return one that is still there after `Starting.KILL_SECONDS`, if any."""

    def close(self) -> None:
        """Release the child's pipes and handles, once it has been killed."""


class ForkServer(Protocol):
    """A Python that has called `Starting.serve_forks`, as the supervisor sees it."""

    is_gone: bool

    def wakeups(self) -> list[Wakeup]:
        """Return what to wait for, to wake when `objection` has an answer."""

    def objection(self) -> str | None:
        """Return why the server cannot be used: "" if it is ready, None while it starts.

        May raise ForkServerGone.
        """

    def fork(self, message: str) -> Child:
        """Fork the server. In the fork, `serve_forks` returns the message. May raise ForkServerGone."""

    def close(self) -> None:
        """Kill the server."""


class LinePipe(Protocol):
    """A pipe that another process opens by its path, and reads line by line."""

    path: str

    def send_line(self) -> None:
        """Send an empty line."""

    def close(self) -> None:
        """Close our end."""


class Starting(Protocol):
    """Starting processes."""

    KILL_SECONDS: float
    IMPORT_SECONDS: float  # how long a healthy Python may take to start and to import torch

    def contain(self, supervise: Callable[[], None], clean_up: Callable[[], None]) -> None:
        """Run `supervise`, with no time limit.

        However it ends, kill all that it started, and then call `clean_up`.
        """

    def containing_pid(self) -> int:
        """Inside `supervise`, return the pid of the process that called `contain`."""

    def start(self, argv: list[str], env: Mapping[str, str], streams: Sequence[int] | None = None) -> Child:
        """Start a contained process, with no input or else with the user's `shared_streams`.

        Its outputs are terminals if the user's stdout is one.
        """

    def stands_in_for_a_console(self, streams: Sequence[int] | None) -> bool:
        """Return whether `start` gives pipes in place of the user's terminal, for lack of terminals of its own."""

    def start_helper(
        self, argv: list[str], output: IO[bytes], pauses: int | None = None
    ) -> subprocess.Popen[bytes]:
        """Start a tool of our own, outside any `Child`.

        If it is killed, the process that it `pauses` is resumed.
        """

    def interrupt_helper(self, helper: subprocess.Popen[bytes]) -> None:
        """Send Ctrl-C to the helper, so that it finishes its work and ends."""

    def start_fork_server(self, command: Callable[[int], list[str]], env: Mapping[str, str]) -> ForkServer | None:
        """Start `command(handle)`, which is to call `serve_forks`. Return None on a system that cannot fork."""

    def serve_forks(self, handle: int, objection: str) -> str:
        """Send the supervisor the `objection` and exit or, if that is empty, fork on each request.

        Only forks return.
        """

    def usable_cores(self) -> int:
        """Return the number of cores that new processes may run on."""

    def free_memory(self) -> int:
        """Return the bytes of memory that new processes can take."""

    def line_pipe(self, folder: str) -> LinePipe:
        """Make a `LinePipe`, in this folder if the system keeps pipes in folders."""

    def shared_streams(self, fds: Sequence[int]) -> ContextManager[list[int]]:
        """Return handles for our stdin and stdout that a local supervisor can inherit, and pass to `start`."""

    def shell_command(self, line: str) -> list[str]:
        """Return the arguments that run a line in the system's shell."""

    def text_of(self, output: bytes) -> str:
        """Return what a process printed as text, with plain line ends."""

    def run_bounded(
        self, argv: list[str], seconds: float, cwd: str | None = None, give_up: Callable[[], bool] = ...
    ) -> tuple[int | None, str]:
        """Run a command. Return its status, which is None if it had to be killed, and the end of its output."""


class ForegroundProgram(Protocol):
    """A program that has our input, output, terminal and signals, and keeps running whatever becomes of us."""

    pid: int

    def poll(self) -> int | None:
        """Return the program's exit status, or None while it runs."""

    def roots(self) -> list[int]:
        """Return the pids that all of the program's processes are, or descend from. Any thread may ask."""

    def end_of_stderr(self) -> str | None:
        """Return the end of the program's stderr, or None if that cannot be read back, as from a terminal."""

    def end(self) -> ProcessState | None:
        """Ask the program and its descendants to end, and soon after kill them.

        Return one that survives, if any.
        """

    def close(self) -> None:
        """Stop passing signals on. The program is left as it is."""


class Foreground(Protocol):
    """Running a program as a shell would."""

    def start(self, argv: list[str], env: Mapping[str, str], stdout: int = ...) -> ForegroundProgram:
        """Start a program whose stacks our descendants may read. Only the main thread can pass signals on."""


class ParentPipes(Protocol):
    """The supervisor's stdin and stdout. Nothing blocks, so deadlines hold while nobody reads."""

    @property
    def backlog(self) -> int:
        """The number of bytes that are waiting to be written."""

    def send(self, piece: bytes) -> None:
        """Queue at most ATOMIC_WRITE bytes, to be written with no other process's output in between."""

    def wait(self, wakeups: Sequence[Wakeup], seconds: float) -> bytes:
        """Sleep until a wakeup or input comes, and return the input. May raise ParentGone."""


class SupervisorPipes(Protocol):
    """The pipes to a supervisor, or to the launcher that starts one."""

    stderr: bytes  # only the end of it
    status: int | None  # the exit status, once it is closed

    def send(self, data: bytes) -> None:
        """Queue input for the supervisor."""

    def exchange(self, seconds: float) -> bytes | None:
        """Write as much input as the supervisor takes.

        Return its output within `seconds`, or None once that has ended.
        """

    def close(self) -> None:
        """Close the supervisor's input, which makes it kill all that it started. Kill it if it does not end."""


class Pipes(Protocol):
    """The two ends of the connection between hangbisect and a supervisor."""

    def to_parent(self) -> ParentPipes:
        """Take over this process's stdin and stdout."""

    def to_supervisor(
        self, argv: list[str], env: Mapping[str, str], cwd: str, streams: Sequence[int]
    ) -> SupervisorPipes:
        """Start the supervisor's command so that it outlives us, and can clean up.

        It inherits the `shared_streams`.
        """


class LogFollower(Protocol):
    """What the system logs while one probe runs."""

    def mark(self) -> None:
        """Note that a probe begins."""

    def since_mark(self, own: Mapping[int, str]) -> KernelLog:
        """Return the GPU driver's log lines since the mark, without other processes' faults.

        `own` maps our pids to names.
        """

    def killed_for_memory(self, status: int | None) -> bool:
        """Return whether a process with this status was killed since the mark for lack of memory."""


class SystemLog(Protocol):
    """The system's own log."""

    def follow(self) -> LogFollower:
        """Start following the log from now."""

    def of_last(self, seconds: float, own: Mapping[int, str]) -> KernelLog:
        """Return the GPU driver's lines of the last `seconds`, without faults of processes outside `own`."""

    def of_boot(self, boot_id: str, since: float) -> KernelLog:
        """Return the GPU driver's lines from an earlier boot, starting at the `time.time` value `since`."""


class Hardware(Protocol):
    """The machine's facts that can be read without starting a GPU."""

    def describe(self) -> dict[str, Any]:
        """Return the system, the cards, the driver and torch's versions, as fields of `model.machine.Machine`."""

    def boot_id(self) -> str:
        """Return a text that differs between machines, and changes at each boot."""


class MemoryRegion(NamedTuple):
    """A readable part of a process's memory. A "device" is the GPU driver's, and may be video memory."""

    start: int
    end: int
    kind: Literal["heap", "anonymous", "file", "device"]
    path: str = ""


class Memory(Protocol):
    """Another process's memory and files. Any call may block forever, and may raise OSError."""

    regions: Sequence[MemoryRegion]  # in order, without the GPU's registers

    def read(self, address: int, size: int) -> bytes:
        """Return `size` bytes from this address, or fewer."""

    def read_file(self, path: str, offset: int, size: int) -> bytes:
        """Return bytes of a regular file, by the path that the process or one of its regions has for it."""


class Inspection(Protocol):
    """Reading what a GPU's driver and its processes hold. A stuck driver can block a read, so helpers do it."""

    def has_rocm_driver(self) -> bool:
        """Return whether this machine has ROCm's kernel driver."""

    def uses_rocm(self, pid: int) -> bool:
        """Return whether the process has opened ROCm's driver."""

    def start_reader(self, argv: list[str], output: IO[bytes], pid: int | None) -> subprocess.Popen[bytes]:
        """Start a helper that has our own right to read that process's memory. Raise OSError if we have none."""

    def memory_of(self, pid: int) -> Memory:
        """Return the process's memory. Call it only in a helper from `start_reader`, since it may block forever."""

    def card_states(self) -> list[CardState]:
        """Return what each AMD card is doing. This call may block forever."""

    def evicted_ms(self, pid: int) -> int | None:
        """Return the total milliseconds for which the driver has kept the process's queues off the GPU."""
