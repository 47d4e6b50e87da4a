"""FAKE streams, events and graphs in place of torch.cuda's, so that the tracer takes the CPU for a GPU.

Import this before the tracer starts, in a process that has torch.
"""

import threading
from pathlib import Path
from types import SimpleNamespace

import torch

from hangbisect.under_test.common import ring
from hangbisect.under_test.tracer import collectives, streams

gpu = SimpleNamespace(
    is_busy=False,  # with work that no op launched
    collectives_end=True,
    error_in_wait=None,
    waits=[],  # for each, the op that was in flight
    captures=0,
    calls_during_a_capture=0,  # each would have broken a real one
)
this_thread = threading.local()


def in_flight(prefix="ring-"):
    (path,) = Path("record").glob(f"{prefix}*")
    return [slot.record["op"] for slot in ring.slots(path.read_bytes(), only=ring.IN_FLIGHT)]


def note_call():
    gpu.calls_during_a_capture += gpu.captures > 0


class NativeStream:
    def query(self):
        note_call()
        return not gpu.is_busy

    def synchronize(self):
        note_call()
        gpu.waits += in_flight()
        error, gpu.error_in_wait, gpu.is_busy = gpu.error_in_wait, None, False
        if error:
            raise RuntimeError(error)


class Stream(NativeStream):
    def record_event(self):
        return Event()


class Event:
    def query(self):
        note_call()
        return gpu.collectives_end


def begin_capture():
    """As an extension does, without torch's graphs."""
    gpu.captures += 1
    this_thread.is_capturing = True


def end_capture():
    gpu.captures -= 1
    this_thread.is_capturing = False


def is_capturing():
    return getattr(this_thread, "is_capturing", False)


class Graph:
    def capture_begin(self, fails=False):
        if fails:
            raise RuntimeError("it cannot begin")
        begin_capture()

    def capture_end(self):
        end_capture()

    def replay(self):
        pass


streams.GPU_TYPE = "cpu"
collectives._handle_of = lambda result: None  # as NCCL gives none
torch._C._cuda_getCurrentRawStream = lambda index: 7 if is_capturing() else 0
torch.cuda.Stream, torch.cuda.CUDAGraph = Stream, Graph
torch.cuda.current_stream = lambda device=None: Stream()
torch.cuda.current_device = lambda: 0
torch.cuda.is_current_stream_capturing = is_capturing
