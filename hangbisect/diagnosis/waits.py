"""What one thread is doing, told from its frames and from where it waits in the kernel."""

import enum
import re
from dataclasses import dataclass

from hangbisect.diagnosis import frames
from hangbisect.under_test.common.protocol import ThreadStack

FOR_THE_GPU = "waits for the GPU"
IN_THE_RUNTIME = "is inside the GPU's runtime"
FOR_A_BATCH = "waits for a DataLoader's batch"
TO_JOIN = "waits for other ranks to join"
FOR_A_CHILD = "waits for a child process"
FOR_A_THREAD = "waits for a thread"
FOR_A_RESULT = "waits for a worker's result"
ON_A_QUEUE = "waits on a queue"
FOR_AN_EVENT = "waits for an event or a condition"
FOR_INPUT = "waits for input or a connection"
TO_WRITE = "waits to write to a full pipe"
ON_A_LOCK = "is blocked on a lock"
SLEEPS = "sleeps"
BUSY = "is busy"
PLAINLY = "waits"
COMPILING = "is compiling, and "  # a prefix for any of the above


class Interest(enum.IntEnum):
    """How likely a thread is to be the cause of a stall, and not one that waits for the cause."""

    IDLE = enum.auto()
    WAITS_FOR_ANOTHER = enum.auto()
    WAITS = enum.auto()
    RUNS = enum.auto()
    COMPILES = enum.auto()
    LOCKED = enum.auto()
    IN_THE_DRIVER = enum.auto()


@dataclass(frozen=True)
class Doing:
    verb: str
    interest: Interest
    stage: str = ""  # such as ", at exit"
    line: str | None = None
    is_users_line: bool = False

    @property
    def is_compiling(self) -> bool:
        return self.verb.startswith(COMPILING)

    @property
    def is_for_a_lock_file(self) -> bool:
        return "lock file" in self.verb


# The first pattern that matches the innermost frames says what the thread does.
_BY_FRAME = (
    (r"torch/cuda/\w+\.py:\d+ in synchronize", FOR_THE_GPU, Interest.IN_THE_DRIVER),
    (
        r"dataloader\.py:\d+ in (_try_get_data|_get_data)",
        FOR_A_BATCH,
        Interest.WAITS_FOR_ANOTHER,
    ),
    (
        r"rendezvous\.py:|in (init_process_group|_new_process_group_helper)",
        TO_JOIN,
        Interest.WAITS,
    ),
    (
        r"subprocess\.py:|popen_\w+\.py:|spawn\.py:\d+ in join|distributed/elastic/",
        FOR_A_CHILD,
        Interest.WAITS_FOR_ANOTHER,
    ),
    (r"threading\.py:\d+ in (join|_shutdown)", FOR_A_THREAD, Interest.WAITS_FOR_ANOTHER),
    (
        r"futures/_base\.py:|multiprocessing/pool\.py:\d+ in (get|wait|next)",
        FOR_A_RESULT,
        Interest.WAITS_FOR_ANOTHER,
    ),
    (r"/queues?\.py:\d+ in (get|put|join)", ON_A_QUEUE, Interest.WAITS),
    (r"(threading|synchronize)\.py:\d+ in wait", FOR_AN_EVENT, Interest.WAITS),
    (r"/(selectors|socket|ssl|connection)\.py:", FOR_INPUT, Interest.WAITS),
)
_BY_WAIT_CHANNEL = (
    (r"do_wait|kernel_wait", FOR_A_CHILD, Interest.WAITS_FOR_ANOTHER),
    (r"nanosleep", SLEEPS, Interest.WAITS),
    (r"kfd_|amdgpu|dma_fence|nv_|os_acquire", FOR_THE_GPU, Interest.IN_THE_DRIVER),
    (
        r"pipe_read|tty_read|wait_woken|inet_csk_accept|skb_wait|sk_wait|unix_stream|wait_for_partner",
        FOR_INPUT,
        Interest.WAITS,
    ),
)
_POLLS_A_LOCK_FILE = re.compile(r"file_baton\.py:\d+ in wait|filelock/\S+ in acquire")
_BLOCKED_ON_A_LOCK_FILE = re.compile(r"locks_|flock|fcntl_setlk")
# This thread polls the pool's workers all the time, and so may seem to be busy.
_POOL_SUPERVISOR = re.compile(r"multiprocessing/pool\.py:\d+ in _handle_workers")
_NATIVE_LOCK = re.compile(r"acquire|sem_(timed|clock)?wait|mutex_lock|PyMutex|semlock", re.IGNORECASE)
_NATIVE_GPU_WAIT = re.compile(r"\b(cu|cuda|hip)\w*Synchronize|\b(cu|cuda|hip)Memcpy|hsa_signal_wait")
_NATIVE_GPU_RUNTIME = re.compile(r"libhsa-runtime|amdhip|libcuda\.|nvcuda")
_FULL_PIPE = re.compile("pipe_write|sock_alloc_send")
_NATIVE_SLEEP = re.compile("nanosleep")
_NATIVE_QUEUE = re.compile(r"\(_queue\.")
_COMPILER = re.compile(
    r"/_inductor/(compile_fx|codecache|async_compile|cpp_builder)|/_dynamo/convert_frame|triton/compiler/|cpp_extension\.py"
)
_EXIT = re.compile(r"threading\.py:\d+ in _shutdown|in (_exit_function|_python_exit)$")
_ENTRY = re.compile(r"in (<module>|_run_module_as_main)$")
_FRAMES_OF_A_WAIT = 8


def doing(thread: ThreadStack, *, is_main: bool) -> Doing:
    """Return what the thread is doing, and how likely that makes it the cause of a stall."""
    stack = frames.of_its_own(thread.python)
    users = next(filter(frames.is_users, stack), None)
    verb, interest = _verb(thread, stack[: stack.index(users)] if users else stack)
    stage = _stage(thread, stack, is_main=is_main)
    if (
        thread.lock_file
        or any(map(_POLLS_A_LOCK_FILE.search, stack))
        or _BLOCKED_ON_A_LOCK_FILE.search(thread.wchan or "")
    ):
        verb, interest = _lock_file_wait(thread), Interest.LOCKED
    elif any(_COMPILER.search(frame) and not frame.endswith("<module>") for frame in stack):
        verb, interest = COMPILING + verb, max(interest, Interest.COMPILES)
    elif any(map(_POOL_SUPERVISOR.search, stack)):
        interest = Interest.IDLE
    elif not users and not stage and interest in (Interest.WAITS, Interest.LOCKED):
        interest = Interest.IDLE  # a library's thread that has nothing to do
    line = users or next(iter(stack), None)
    return Doing(verb, interest, stage, line and frames.line_of(line), users is not None)


def _lock_file_wait(thread: ThreadStack) -> str:
    if not thread.lock_file:
        return "waits for a lock file"
    holder = f" (held by process {thread.lock_holder})" if thread.lock_holder else ""
    return f"waits for the lock file {thread.lock_file}{holder}"


def _verb(thread: ThreadStack, library_frames: tuple[str, ...]) -> tuple[str, Interest]:
    native = "\n".join(thread.native)
    if thread.state == "D":
        return f"is stuck in the kernel ({thread.wchan or 'no wait channel is readable'})", Interest.IN_THE_DRIVER
    if thread.state == "T":
        return "has been stopped by a signal", Interest.IN_THE_DRIVER
    if _NATIVE_GPU_WAIT.search(native):
        return FOR_THE_GPU, Interest.IN_THE_DRIVER
    if _NATIVE_GPU_RUNTIME.search(native):
        return IN_THE_RUNTIME, Interest.IN_THE_DRIVER
    if _FULL_PIPE.search(thread.wchan or ""):
        return TO_WRITE, Interest.RUNS
    innermost = "\n".join(library_frames[:_FRAMES_OF_A_WAIT])
    for patterns, text in ((_BY_FRAME, innermost), (_BY_WAIT_CHANNEL, thread.wchan or "")):
        for pattern, verb, interest in patterns:
            if re.search(pattern, text) and (thread.state != "R" or interest == Interest.IN_THE_DRIVER):
                return verb, interest
    if thread.state == "R":
        return BUSY, Interest.RUNS
    if _NATIVE_SLEEP.search(native.partition("\n")[0]):
        return SLEEPS, Interest.WAITS
    if _NATIVE_QUEUE.search(native):
        return ON_A_QUEUE, Interest.WAITS
    in_a_library = any(
        re.search(r"\((?!libc[.-]|libpthread|(lib)?python|_multiproc)", frame) for frame in thread.native[:3]
    )
    if thread.is_at_a_lock or _NATIVE_LOCK.search(native) or ("futex" in (thread.wchan or "") and not in_a_library):
        return ON_A_LOCK, Interest.LOCKED
    return PLAINLY, Interest.WAITS


def _stage(thread: ThreadStack, stack: tuple[str, ...], *, is_main: bool) -> str:
    imported = next((frame for frame in stack if frame.endswith(" in <module>")), None)
    if imported and any("importlib._bootstrap" in frame for frame in stack):
        return f", at import of {frames.short(imported).partition(':')[0]}"
    # Once the main module has returned, its frame is gone from under the exit handlers.
    is_forked_worker = stack != frames.without_ours(thread.python)
    has_left_main = is_main and thread.python and not _ENTRY.search(thread.python[-1]) and not is_forked_worker
    is_finalizing = any("Finalize" in frame or "exit_handlers" in frame for frame in thread.native)
    return ", at exit" if has_left_main or is_finalizing or any(map(_EXIT.search, stack)) else ""
