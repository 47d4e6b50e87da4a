"""`attach` on processes of ROCm's real runtime. The kernel driver, the card and every fault are SIMULATED."""

import contextlib
import shlex
import subprocess
import time
from pathlib import Path

import pytest
from harness import as_json, hangbisect, wait_until
from test_runtime import on, report, simulated_machine

from hangbisect.readers.load import load
from hangbisect.under_test.supervisor.queue_look import QueueLook

GFX1010, GFX1151 = 100100, 110501
# The fourth product or the fifth: for some targets the runtime first launches a kernel of its own.
STUCK = "SIMULATED_STUCK_KERNEL=5"


def waits_for_the_gpu(pid):
    """The runtime's own start puts a packet or two into a queue, but no more, and no copy."""
    queues = QueueLook([pid]).finish(lambda: time.sleep(0.1)).queues
    return any(queue.engine == "dma" or queue.write - queue.read > 4 for queue in queues)


@contextlib.contextmanager
def running(machine, *calls):
    """Yield the program once it has given the GPU its work. It has to outlive whatever is done to it."""
    with subprocess.Popen([*machine, "python3", "hip_calls.py", *calls]) as process:
        try:
            wait_until(lambda: waits_for_the_gpu(process.pid))
            yield process
            assert process.poll() is None
        finally:
            process.kill()


def attach(machine, faults, *calls):
    with running([*machine, *faults], *calls) as process:
        return as_json(
            "attach",
            "--launcher",
            shlex.join(machine),
            "--python",
            "python3",
            "--out",
            "out",
            "--timeout",
            3,
            process.pid,
        )


def with_work(ran):
    return [queue for queue in ran.json["trace"]["stall"]["queues"] if queue["oldest"]]


@pytest.mark.parametrize(
    ("target", "calls", "dtype"),
    [
        (GFX1151, ("products", "12", "bf16"), "bf16"),
        (GFX1010, ("products", "12", "fp32"), "fp32"),  # whose kernels give their arguments no names
        (GFX1151, ("graph", "12"), "fp16"),
    ],
)
def test_a_product_that_never_ends_is_named_with_its_sizes_and_dtype(target, calls, dtype):
    ran = attach(simulated_machine(target=target), [STUCK], *calls)
    (queue,) = with_work(ran)
    assert (ran.code, queue["moving"]) == (1, False) and queue["oldest"]["kernel"].startswith("Cijk_Alik_Bljk_")
    (entry,) = load("out/shapes.toml", {}).entries
    assert (entry.case.op, entry.case.choices["dtype"]) == ("linear", dtype)
    assert queue["read"] in (3, 4)  # products that have finished, of which the first had 101 tokens
    assert entry.case.dims == {"batch": 1, "tokens": 101 + queue["read"], "out": 384, "in": 256}
    assert f"linear 384x256 {dtype}" in report()
    firmware_is_blamed = any("MES firmware 0x83" in issue["title"] for issue in ran.json["known_issues"])
    assert firmware_is_blamed == (target == GFX1151)


@pytest.mark.parametrize(
    ("calls", "size", "engines"),
    [(("copy", "7"), 7 * 2**16, ["dma"]), (("copy_then_scale", str(2**25)), 2**25, ["dma", "compute"])],
)
def test_a_stalled_copy_is_named_whether_or_not_a_barrier_waits_for_it(calls, size, engines):
    ran = attach(simulated_machine("stall"), [], *calls)
    assert ran.code == 1 and [queue["engine"] for queue in with_work(ran)] == engines
    assert {(queue["oldest"]["kind"], queue["oldest"]["arguments"]["bytes"]) for queue in with_work(ran)} == {
        ("copy", size)
    }
    assert f"a DMA copy with {size} bytes" in report() and not Path("out/shapes.toml").exists()


def test_trace_names_the_kernel_too():
    machine = [*simulated_machine(), STUCK]
    limits = ("--stop-after", 20, "--startup-timeout", 60)
    ran = as_json("trace", *on(machine), *limits, "--", "python3", "hip_calls.py", "products", "12")
    assert ran.code == 1 and with_work(ran)[0]["oldest"]["kernel"].startswith("Cijk_")
    assert "Oldest unfinished kernel" in report()


def test_watch_kills_a_program_whose_kernel_never_ends():
    program = [*simulated_machine(), STUCK, "python3", "hip_calls.py", "products", "12"]
    ran = as_json("watch", "--kill", "--timeout", 3, "--out", "out", "--", *program)
    assert (ran.code, ran.json["trace"]["killed"]) == (1, True) and "linear 384x256 fp16" in report()


def test_doctor_shows_bad_firmware_before_anything_has_failed():
    ran = hangbisect("doctor", *on(simulated_machine(target=GFX1151)))
    assert "Known issue" in ran.out and "MES firmware 0x83" in report()


def test_a_long_queue_of_slow_kernels_is_no_hang():
    ran = attach(simulated_machine(), ["SIMULATED_KERNEL_MS=1000"], "products", "300")
    assert ran.code == 0 and [queue["moving"] for queue in with_work(ran)] == [True]
