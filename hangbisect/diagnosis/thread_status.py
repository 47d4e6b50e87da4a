"""Classifies one thread of a running program as working, idle or held up, by what it did while it was observed."""

import enum
import functools
import re
from dataclasses import dataclass, replace

from hangbisect.diagnosis import frames, waits
from hangbisect.diagnosis.waits import Doing, Interest
from hangbisect.under_test.common.motion import ProcessMotion, ThreadMotion
from hangbisect.under_test.common.protocol import ProcessStacks, ThreadStack


class Status(enum.Enum):
    IGNORED = enum.auto()  # a library's helper, which neither does the program's work nor brings it any
    WORKS = enum.auto()
    SERVES = enum.auto()  # it waits for requests
    IDLE = enum.auto()  # it will wake without the program's help: it sleeps, reads, or has a timeout
    PARKED = enum.auto()  # only another thread or process of the program can wake it
    ON_A_LOCK = enum.auto()
    BLOCKED = enum.auto()  # in the midst of its work, as in an op or for a batch
    ON_PEERS = enum.auto()
    ON_THE_GPU = enum.auto()
    FROZEN = enum.auto()  # in the kernel, or by a signal


_BUSY_SHARE = 0.05
# A wait that spins touches no new memory, but the kernel's balancing of memory nodes causes a few faults.
_MOST_FAULTS_A_SECOND = 100
_WAKES_A_SECOND_OF_A_TRANSFER = 20
_BYTES_A_SECOND_OF_A_TRANSFER = 8192  # more than a heartbeat or a progress bar writes
_HELPER_FRAMES = re.compile(
    r"tqdm/_monitor\.py:|multiprocessing/(resource_\w+|forkserver)\.py:|_utils/pin_memory\.py:"
    r"|multiprocessing/(pool|queues)\.py:\d+ in (_handle_\w+|_feed)|futures/process\.py:\d+ in run"
    r"|_inductor/compile_worker/|_inductor/async_compile\.py:\d+ in run|distributed/elastic/"
)
_HELPER_THREADS = re.compile(r"pt_|gloo|cuda|NCCL", re.IGNORECASE)
_SERVING_FRAME = re.compile(r"/selectors\.py:|/asyncio/|/zmq/|socket\.py:\d+ in accept|distributed/rpc/api\.py:")
_SERVING_CHANNEL = re.compile(r"ep_poll|epoll|_accept|tty_read")
_POLLING_CHANNEL = re.compile(r"poll|select")
_INSIDE_TORCH = re.compile(r"\((lib)?(torch|c10|gloo|[nr]ccl)")
_COLLECTIVE = re.compile(r"c10d|gloo|[nr]ccl", re.IGNORECASE)
_SPINNING_COLLECTIVE = re.compile(r"\(lib(mpi|open-pal|uc[cpt])[._-]")
_NATIVE_COMPILER = re.compile(r"comgr|hiprtc|nvrtc|ptxjit|nvJitLink|nvvm|LLVM")
_WITHIN_THE_PROGRAM = (
    waits.FOR_A_CHILD,
    waits.FOR_A_THREAD,
    waits.FOR_A_RESULT,
    waits.ON_A_QUEUE,
    waits.FOR_AN_EVENT,
)


@dataclass(frozen=True)
class SeenThread:
    process: ProcessStacks
    thread: ThreadStack
    of_process: ProcessMotion
    motion: ThreadMotion
    seconds: float
    # Set if the observation took no native stacks, and serves only to find the threads that deserve one.
    suspects_the_worst: bool = False

    @property
    def is_main(self) -> bool:
        return self.thread is self.process.threads[0]

    @functools.cached_property
    def doing(self) -> Doing:
        return waits.doing(self.thread, is_main=self.is_main)

    @functools.cached_property
    def status(self) -> Status:
        return _status(self)

    @property
    def is_busy(self) -> bool:
        return _is_busy(self.thread, self.motion)

    @property
    def has_run(self) -> bool:
        # A trace of CPU time with no sleep after it is the sampler's doing, as under Wine.
        return bool(self.motion.sleeps or self.is_busy or self.motion.changed_frames)

    @property
    def is_steady(self) -> bool:
        """Whether the thread is known to have stayed at one place in its Python code."""
        if self.motion.samples or (self.suspects_the_worst and self.thread.python):
            return not self.motion.changed_frames
        return not self.has_run

    @property
    def launches_work(self) -> bool:
        """Whether it leaves its wait for the GPU again and again, too briefly for any sample to see."""
        return self.is_busy and self.motion.rewrote_its_stack

    @property
    def only_spins(self) -> bool:
        """Whether the thread used a core at one place, and neither wrote nor touched new memory."""
        return self.is_busy and self.is_steady and not self.leaves_traces

    @property
    def may_be_spinning(self) -> bool:
        """Whether the thread may be spinning in a wait for the GPU, judging without its native stack."""
        is_unexplained = self.only_spins and not self.thread.native
        return is_unexplained and self.of_process.has_a_gpu and not self.launches_work

    @property
    def leaves_traces(self) -> bool:
        """Whether the thread wrote or touched new memory, which a spinning wait does not."""
        return bool(self.motion.written) or self.motion.page_faults > _MOST_FAULTS_A_SECOND * self.seconds


def at_rest(process: ProcessStacks, motion: ProcessMotion) -> ProcessStacks:
    """Return the process with each thread that mostly slept shown asleep, even if it had just woken."""
    threads = (
        replace(thread, state="S") if thread.state == "R" and not _is_busy(thread, moved) else thread
        for thread, moved in zip(process.threads, motion.threads, strict=True)
    )
    return process if motion.is_new else replace(process, threads=tuple(threads))


def _is_busy(thread: ThreadStack, motion: ThreadMotion) -> bool:
    """Return whether the thread used a core, or was runnable throughout on a machine with none to spare."""
    return motion.share_of_a_core >= _BUSY_SHARE or (thread.state == "R" and not motion.sleeps)


def _status(seen: SeenThread) -> Status:
    thread = seen.thread
    if seen.process.name == "py-spy" or any(map(frames.is_the_supervisors, thread.python)):
        return Status.IGNORED  # another run of ours watches the same program
    if thread.state == "T" or (thread.state == "D" and not seen.has_run):
        return Status.FROZEN if thread.python or seen.is_main or thread.state == "D" else Status.IGNORED
    if seen.motion.written > _BYTES_A_SECOND_OF_A_TRANSFER * seen.seconds:
        return Status.WORKS
    if not thread.python and not seen.is_main:
        return _of_a_native_thread(seen)
    if seen.is_steady and not seen.leaves_traces and (held := _held_in_native_code(seen)):
        return held
    is_a_helper = not seen.doing.is_users_line and any(map(_HELPER_FRAMES.search, thread.python))
    if is_a_helper and not seen.is_main:
        return Status.WORKS if seen.is_busy and seen.leaves_traces else Status.IGNORED
    if seen.is_busy or (seen.of_process.is_new and thread.state == "R"):
        return Status.WORKS
    if is_a_helper or seen.process.role == "helper of multiprocessing":
        return Status.IGNORED
    return _of_a_quiet_thread(seen)


def _of_a_native_thread(seen: SeenThread) -> Status:
    """Classify a thread with no Python frames. In a process that uses a GPU, some spin while they wait."""
    if seen.is_busy and (seen.leaves_traces or not seen.of_process.has_a_gpu):
        return Status.WORKS
    if _HELPER_THREADS.match(seen.thread.name):
        return Status.IGNORED
    if _SERVING_CHANNEL.search(seen.thread.wchan or ""):
        return Status.SERVES
    is_python = bool(seen.process.threads[0].python)
    return Status.IGNORED if is_python or seen.motion.waits_without_limit else Status.IDLE


def _held_in_native_code(seen: SeenThread) -> Status | None:
    """Return the status of a thread that has not left its line, if it waits for the GPU, other ranks or an op."""
    verb, has_a_gpu = seen.doing.verb.removeprefix(waits.COMPILING), seen.of_process.has_a_gpu
    native = "\n".join(seen.thread.native)
    is_a_collective = _COLLECTIVE.search(native) or "/distributed_c10d.py:" in "".join(seen.thread.python[:1])
    if _NATIVE_COMPILER.search(native) or _serves(seen):
        return None
    if seen.launches_work and not (_SPINNING_COLLECTIVE.search(native) or "::barrier" in native):
        return None
    if verb in (waits.FOR_THE_GPU, waits.IN_THE_RUNTIME):
        return Status.ON_THE_GPU
    if "TCPStore" in native and not seen.motion.reads:  # it polls for the other ranks
        return Status.ON_PEERS
    is_unexplained = verb in (waits.PLAINLY, waits.SLEEPS, waits.ON_A_LOCK, waits.BUSY)
    may_wait = has_a_gpu or not seen.has_run  # a GPU is polled, where a thread on the CPU would sleep
    if seen.suspects_the_worst and seen.thread.python and is_unexplained:
        if has_a_gpu or (seen.is_busy and seen.process.rank is not None):
            return Status.ON_THE_GPU if has_a_gpu else Status.ON_PEERS
        return None if seen.has_run else Status.BLOCKED
    if _SPINNING_COLLECTIVE.search(native) or (may_wait and is_a_collective):
        return Status.ON_PEERS
    if not seen.has_run and _INSIDE_TORCH.search(native):
        return Status.BLOCKED
    return None


def _of_a_quiet_thread(seen: SeenThread) -> Status:
    doing, motion = seen.doing, seen.motion
    verb = doing.verb.removeprefix(waits.COMPILING)
    has_moved_on = motion.changed_frames > _depth_of_the_wait(seen.thread)
    if _serves(seen) and verb not in _WITHIN_THE_PROGRAM:
        return Status.SERVES
    # These waits wake now and then, only to wait again.
    if not has_moved_on and (verb in (waits.FOR_A_BATCH, waits.TO_JOIN) or doing.is_for_a_lock_file):
        return Status.ON_PEERS if verb == waits.TO_JOIN else Status.BLOCKED
    if seen.has_run:
        return Status.WORKS if _wakes_to_work(seen, verb, has_moved_on=has_moved_on) else Status.IDLE
    if verb == waits.TO_WRITE:
        return Status.BLOCKED
    if doing.interest == Interest.LOCKED:
        return Status.ON_A_LOCK
    if verb == waits.FOR_AN_EVENT and seen.is_main and seen.of_process.handles_termination:
        return Status.IDLE  # as a service waits for the signal to stop
    has_no_limit = motion.waits_without_limit or (verb in _WITHIN_THE_PROGRAM and _waits_for_a_process(seen))
    return Status.PARKED if has_no_limit else Status.IDLE


def _wakes_to_work(seen: SeenThread, verb: str, *, has_moved_on: bool) -> bool:
    """Return whether a thread that uses little CPU is working, as in a download, and not just polling."""
    if seen.is_main and has_moved_on and seen.doing.is_users_line:
        return True
    if verb in _WITHIN_THE_PROGRAM:
        return False
    if seen.is_main:
        return bool(seen.thread.python or seen.leaves_traces) and (
            verb != waits.SLEEPS or seen.process.role == "DataLoader worker"
        )
    return verb != waits.SLEEPS and seen.motion.sleeps > _WAKES_A_SECOND_OF_A_TRANSFER * seen.seconds


def _serves(seen: SeenThread) -> bool:
    stack = seen.thread.python
    if any("multiprocessing/connection.py:" in frame or "/subprocess.py:" in frame for frame in stack[:3]):
        return False
    return bool(_SERVING_CHANNEL.search(seen.thread.wchan or "") or (stack and _SERVING_FRAME.search(stack[0])))


def _waits_for_a_process(seen: SeenThread) -> bool:
    """Return whether the thread waits, with no timeout, for another process of the program to end or to write."""
    channel = seen.thread.wchan or ""
    if seen.doing.verb == waits.FOR_A_CHILD:
        return bool(channel) and "sleep" not in channel
    return bool(channel) and "futex" not in channel and not _POLLING_CHANNEL.search(channel)


def _depth_of_the_wait(thread: ThreadStack) -> int:
    """Return how many of the thread's innermost frames are in torch or the standard library, doing the waiting."""
    is_callers = (not frames.is_plumbing(frame) for frame in thread.python)
    return next((depth for depth, is_caller in enumerate(is_callers) if is_caller), len(thread.python))
