"""Reading ROCm's queues from outside, in SIMULATED memory, and what is made of them."""

import random
import struct
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
import queue_memory as simulated
from queue_memory import FILL, PRODUCT, SimulatedMemory, barrier, dispatch

from hangbisect.codegen.kinds import describe
from hangbisect.diagnosis import stuck_queues
from hangbisect.under_test.common.gpu_state import CardState, GpuQueue, GpuState, Packet
from hangbisect.under_test.os.interface import MemoryRegion
from hangbisect.under_test.os.linux import inspection, system_log
from hangbisect.under_test.rocm.binary import Source, Unreadable
from hangbisect.under_test.rocm.elf import Elf
from hangbisect.under_test.rocm.helper import read_queues
from hangbisect.under_test.rocm.metadata import arguments_of
from hangbisect.under_test.supervisor import queue_look
from hangbisect.under_test.supervisor.queue_look import QueueLook, compared

SIZES = {"SizesFree0": 384, "SizesFree1": 100, "SizesFree2": 1, "SizesSum": 256}
EXTREMES = (b"\0" * 8, b"\xff" * 8, b"\xdd\xff\xff\xff\xff", b"\x91" * 40, b"\x7f")


def stuck(memory):
    state = read_queues(7, memory)
    return replace(state, queues=tuple(compared(queue, state) for queue in state.queues))


def rows(state):
    return dict(stuck_queues.describe(state))


@pytest.mark.parametrize("finished", [2, 63, 1000])
def test_the_oldest_kernel_is_named_with_its_neighbours_wherever_the_ring_wraps(finished):
    state = stuck(SimulatedMemory([dispatch(PRODUCT), dispatch(FILL), barrier(0)], finished))
    (queue,) = state.queues
    assert (queue.read, queue.write, queue.is_stuck, state.problems) == (finished, finished + 3, True, ())
    assert queue.oldest == Packet("kernel", PRODUCT, (768, 4, 1), (64, 1, 1), SIZES)
    assert [(p.kind, p.arguments) for p in queue.behind] == [("kernel", {"#0": 384}), ("barrier", {})]
    assert rows(state) == {
        "Oldest unfinished kernel": f"{PRODUCT}  (2 more wait behind it)",
        "That is": "linear 384x256 fp16 tokens=100 bias=off",
        "Just before it": FILL,
    }


def test_a_packet_that_is_done_before_the_index_says_so_is_passed_over():
    (queue,) = stuck(SimulatedMemory([dispatch(FILL, kind=1), dispatch(PRODUCT)])).queues
    assert (queue.read, queue.oldest.kernel) == (3, PRODUCT)
    assert not stuck(SimulatedMemory([dispatch(FILL, kind=1)])).queues[0].is_stuck


def test_a_barrier_is_a_copy_only_if_it_waits_for_that_copy():
    state = stuck(SimulatedMemory([barrier(simulated.COPY_SIGNAL), barrier(simulated.DOORBELL)], copy_bytes=5000))
    dma, compute = state.queues
    assert dma.oldest == compute.oldest == Packet("copy", arguments={"bytes": 5000})
    assert compute.behind == (Packet("barrier"),)
    assert stuck_queues.describe(state) == [("Oldest unfinished copy", "a DMA copy with 5000 bytes to go")]


def test_code_is_read_from_a_file_too():
    memory = SimulatedMemory([dispatch(PRODUCT)])
    memory.files["/my lib.so"] = bytes(100) + simulated.code_object()
    memory.put(simulated.URI, f"file:///my%20lib.so#offset=100&size={len(simulated.code_object())}\0".encode())
    assert read_queues(7, memory).queues[0].oldest.arguments == SIZES


@pytest.mark.parametrize(
    ("address", "data", "said"),
    [
        (simulated.QUEUE + 136, b"\x90", "its queues could not be read"),
        (simulated.QUEUE + 24, b"\x41", "a queue could not be read"),
        (simulated.CODE, b"free", "a kernel's name could not be read"),
        (simulated.LIBRARY + 20, b"new", "has changed since it was loaded"),
        (simulated.DMA_RING, b"\x63", "a DMA queue could not be read"),
    ],
)
def test_another_layout_is_refused(address, data, said):
    memory = SimulatedMemory([dispatch(PRODUCT)], copy_bytes=64)
    memory.put(address, data)
    assert said in rows(stuck(memory))["Not read"]


def test_video_memory_and_registers_are_never_touched():
    maps = """\
1000-2000 rw-s 0 00:05 1 /dev/kfd
2000-3000 ---p 0 00:00 0
3000-4000 rw-s 0 00:05 2 /dev/dri/renderD128"""
    assert list(inspection.regions_in(maps)) == [MemoryRegion(0x3000, 0x4000, "device", "/dev/dri/renderD128")]
    video = 2**32  # which the simulated memory does not have, so that a read of it would raise
    memory = SimulatedMemory([dispatch(PRODUCT)])
    memory.regions.append(MemoryRegion(video, 2 * video, "device"))
    memory.put(simulated.RING + 2 * 64 + 40, struct.pack("<Q", video))
    state = stuck(memory)
    assert state.queues[0].oldest.kernel == PRODUCT and "arguments could not be read" in state.problems[0]
    assert stuck_queues.entries(state) == []


def damage(chance):
    pointer = struct.pack("<Q", chance.randrange(1, 9) * 2**24 + chance.randrange(16) * 256)
    return chance.choice([chance.randbytes(chance.choice([1, 1, 4, 8])), pointer, chance.choice(EXTREMES)])


def test_damaged_memory_gives_an_answer_or_a_refusal_from_a_bounded_amount_of_reading():
    outcomes = set()
    for seed in range(1200):
        chance = random.Random(seed)
        memory = SimulatedMemory([dispatch(PRODUCT), barrier(simulated.COPY_SIGNAL)], copy_bytes=64)
        for place in chance.choices(memory.written, k=chance.choice([1, 2, 8])):
            memory.put(chance.choice(place), damage(chance))
        state = stuck(memory)
        assert state.queues or state.problems, seed
        assert msgspec.json.decode(msgspec.json.encode(state), type=GpuState) == state, seed
        assert all(text.isprintable() for _, text in stuck_queues.describe(state)), seed
        assert memory.bytes_read < 2**22, seed
        outcomes.add((bool(stuck_queues.entries(state)), bool(state.problems)))
    assert outcomes >= {(True, False), (False, True)}


def test_a_list_of_code_that_leads_back_to_itself_ends():
    memory = SimulatedMemory([dispatch(PRODUCT)] * 4)
    memory.put(simulated.LINK + 24, struct.pack("<Q", simulated.LINK))
    assert "has no end" in read_queues(7, memory).problems[0] and memory.bytes_read < 2**22


def test_a_damaged_code_object_gives_an_answer_or_a_refusal():
    outcomes = set()
    for seed in range(4000):
        chance = random.Random(seed)
        data = bytearray(simulated.code_object())
        for _ in range(chance.choice([1, 3])):
            at, new = chance.randrange(len(data)), damage(chance)
            data[at : at + chance.choice([len(new), len(new), 0, len(data)])] = new
        source = Source(lambda at, size, data=bytes(data): data[at : at + size], len(data))
        try:
            code = Elf(source)
            name = code.name_at(simulated.KERNELS[PRODUCT])
            listed = [argument for notes in code.notes() for argument in arguments_of(name, notes) or ()]
            assert all(argument.size <= 8 for argument in listed) and len(listed) < len(data), seed
            outcomes.add(len(listed))
        except Unreadable:
            outcomes.add("refused")
    assert outcomes >= {4, "refused"}


def test_a_kernel_without_arguments_is_not_given_its_neighbours():
    kernels = [{".args": [{".offset": 0, ".size": 4}], ".symbol": "a.kd"}, {".symbol": "b.kd"}]
    with pytest.raises(Unreadable):
        arguments_of("b.kd", msgspec.msgpack.encode(kernels))


def test_a_kernel_whose_name_ends_as_another_does_gets_its_own_arguments():
    sizes = {"big_fill.kd": 8, "fill.kd": 4}
    kernels = [{".args": [{".offset": 0, ".size": size}], ".symbol": name} for name, size in sizes.items()]
    assert arguments_of("fill.kd", msgspec.msgpack.encode(kernels)) == [("#0", 0, 4)]


ONE = 0x3F800000
UNNAMED = [1, 2, 3, 4, ONE, 0, 384, 1, 384, 1, 256, 1, 256, 1, 384, 100, 1, 256, 1, 3, 2]


@pytest.mark.parametrize(
    ("name", "arguments", "case"),
    [
        (
            "Alik_Bljk_BBS_BH_Bias_MT1",
            {**SIZES, "Gemm info": 1, "bias": 2**40, "alpha": ONE},
            "linear 384x256 bf16 tokens=100",
        ),
        ("Alik_Bljk_SB_MT128x64x12_", dict(enumerate(UNNAMED)), "linear 384x256 fp32 tokens=100 bias=off"),
        ("Alik_Bljk_SB_MT128x64x12_", dict(enumerate([*UNNAMED, 0])), None),
        ("Alik_Bljk_HHS_BH_MT1", {**SIZES, "Gemm info": 2**30 + 1}, None),
        ("Alik_Bljk_HHS_BH_MT1", {**SIZES, "SizesSum": 0}, None),
        ("Alik_Bljk_F8BS_BH_MT1", SIZES, None),
        ("Alik_Bljk_B8B8S_BH_MT1", SIZES, None),
        ("H_PostGSU_VW2", SIZES, None),
    ],
)
def test_a_product_gives_a_case_only_if_its_types_and_sizes_are_certain(name, arguments, case):
    named = {key if isinstance(key, str) else f"#{key}": value for key, value in arguments.items()}
    state = GpuState((GpuQueue(7, 0, 1, False, Packet("kernel", f"Cijk_{name}", arguments=named)),))
    assert [describe(entry.case) for entry in stuck_queues.entries(state)] == ([case] if case else [])


def test_what_a_case_lacks_of_its_kernel_is_said():
    arguments = {**SIZES, "SizesFree2": 6, "Beta": ONE, "StridesA": 384 * 256 << 32 | 400}
    state = GpuState((GpuQueue(7, 0, 1, False, Packet("kernel", "Cijk_Ailk_Bljk_SB_MT1", arguments=arguments)),))
    (entry,) = stuck_queues.entries(state)
    assert (entry.case.op, entry.case.dims["batch"]) == ("matmul", 6)
    assert "lda 400" in rows(state)["That is"] and "beta 1" in rows(state)["That is"]


@pytest.mark.parametrize(
    ("then", "now", "moving"),
    [((3, 9), (3, 9), False), ((3, 9), (3, 20), False), ((3, 9), (4, 9), True), ((3, 3), (3, 4), True)],
)
def test_movement_is_work_that_ends_or_that_comes_to_an_empty_queue(then, now, moving):
    earlier = GpuState((GpuQueue(7, *then),))
    assert compared(GpuQueue(7, *now), earlier).moving is moving
    assert compared(GpuQueue(8, *now), earlier).moving is None


def test_the_cards_state(tmp_path):
    files = {
        "drm/card0/device/vendor": "0x10de",
        "drm/card1/device/vendor": "0x1002",
        "drm/card1/device/gpu_busy_percent": "100",
        "drm/card1/device/hwmon/hwmon3/power1_average": "41200000",
        "drm/card1/device/hwmon/hwmon3/power1_cap": "120000000",
        "drm/card1/device/devcoredump/data": "",
        "kfd/kfd/proc/7/stats_1/evicted_ms": "250",
    }
    for name, text in files.items():
        (tmp_path / "sys/class" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "sys/class" / name).write_text(text)
    (card,) = inspection.card_states(str(tmp_path))
    assert card == CardState("card1", 100, 41, 120, f"{tmp_path}/sys/class/drm/card1/device/devcoredump/data")
    assert inspection.evicted_ms(7, str(tmp_path)) == 250
    assert rows(GpuState(cards=(card,)))["Card"].startswith("card1: 100% busy, 41 W of 120, the driver has left")


def test_only_the_recent_lines_of_the_kernels_log_are_taken(tmp_path):
    now = int(time.monotonic() * 1e6)
    (tmp_path / "kmsg").write_text(f"3,1,0,-;amdgpu: old\n3,2,{now},-;amdgpu: GPU reset begin!\n DEVICE=amdgpu\n")
    assert system_log.of_last(5, {}, str(tmp_path / "kmsg")).lines == ("amdgpu: GPU reset begin!",)


PROCESS_WITH_A_QUEUE = """
import ctypes, mmap, struct, sys
driver, memory = open("dev/kfd", "w"), mmap.mmap(-1, 8192, flags=mmap.MAP_PRIVATE)
page = ctypes.addressof(ctypes.c_char.from_buffer(memory))
struct.pack_into("<8xQQI28xQ64xQI", memory, 0, page + 4096, page + 1024, 64, 1, 0, 128)
struct.pack_into("<Q", memory, 1024 + 48, page)
memory[4096] = 3
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def process(tmp_path):
    (tmp_path / "dev").mkdir()
    argv = [sys.executable, "-c", PROCESS_WITH_A_QUEUE]
    with subprocess.Popen(argv, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as started:
        started.stdout.readline()
        yield started


def look(pid, earlier=None):
    return QueueLook([pid], earlier).finish(lambda: time.sleep(0.02))


def test_a_real_process_is_read_and_goes_on(process):
    open_before = len(list(Path("/proc/self/fd").iterdir()))
    (queue,) = look(process.pid, look(process.pid)).queues
    assert (queue.pid, queue.oldest, queue.is_stuck, process.poll()) == (process.pid, Packet("barrier"), True, None)
    assert len(list(Path("/proc/self/fd").iterdir())) <= open_before


def test_a_read_that_blocks_is_given_up(process, monkeypatch):
    monkeypatch.setattr(queue_look, "_HELPER", "import time; time.sleep(60)")
    monkeypatch.setattr(queue_look, "_LOOK_SECONDS", 0.2)
    assert (
        f"pid {process.pid}: its queues could not be read: the read did not end" in look(process.pid).problems[-1]
    )
