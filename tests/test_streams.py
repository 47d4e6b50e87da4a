"""How the tracer waits for streams, and for collectives on them, against the FAKE ones of fake_streams.py."""

import textwrap

from harness import ROOT
from traced_forks import events, line, records, run_traced

FAKES = f"sys.path.append({str(ROOT / 'tests')!r})\nimport fake_streams"
OPENING = """\
import contextlib, threading, time, torch, torch.distributed as dist
from fake_streams import begin_capture, end_capture, gpu, in_flight
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
x = torch.ones(3)
gpu.waits.clear()
"""


def run(body):
    """The body begins at line 6, and may assert."""
    ran = run_traced(OPENING + textwrap.dedent(body), before=FAKES)
    assert ran.code == 0, ran.err


def ops_behind():
    return [slot.record["op"] for slot in records() if slot.record.get("behind")]


def test_an_op_is_in_flight_until_its_stream_has_been_waited_for():
    run(
        "x.sin().view(3, 1).cos()\nassert gpu.waits == ['aten.sin.default', 'aten.cos.default'] and not in_flight()"
    )


def test_unseen_work_is_waited_for_before_the_next_op_and_placed_between_two_lines():
    run("""\
        x.sin()
        gpu.is_busy = True
        x.cos()
        assert gpu.waits == ["aten.sin.default", "unseen GPU work", "aten.cos.default"]
    """)
    unseen = records()[-2].record
    assert (unseen["after"], unseen["lines"]) == ([line(6)], [line(8)])


def test_an_error_that_surfaces_in_a_wait_reaches_the_program_and_belongs_to_what_was_waited_for():
    run("""\
        for gpu.is_busy, gpu.error_in_wait in [(False, "of the op"), (True, "of unseen work")]:
            with contextlib.suppress(RuntimeError):
                x.sin()
                raise SystemExit("the error was lost")
        assert not in_flight()
    """)
    assert [(event["call"]["op"], event["error"]) for event in events("raised")] == [
        ("aten.sin.default", "RuntimeError: of the op"),
        ("unseen GPU work", "RuntimeError: of unseen work"),
    ]


def test_ops_behind_a_collective_are_not_waited_for_until_it_has_ended():
    run("""\
        gpu.collectives_end = False
        dist.all_reduce(x)
        x.sin()
        assert gpu.waits == [] and in_flight("collectives-") == ["all_reduce"]
        gpu.collectives_end = True
        x.cos()
        assert gpu.waits == ["aten.cos.default"] and in_flight("collectives-") == []
    """)
    assert ops_behind() == ["aten.sin.default"]


def test_a_collectives_end_is_noticed_though_no_op_follows():
    run("""\
        gpu.collectives_end = False
        dist.all_reduce(x)
        gpu.collectives_end = True
        while in_flight("collectives-"):
            time.sleep(0.01)
    """)


def test_no_thread_asks_the_gpu_anything_while_a_graph_is_captured():
    run("""\
        gpu.collectives_end = False
        dist.all_reduce(x)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        gpu.collectives_end = True
        x.sin()
        dist.broadcast(x, 0)
        other = threading.Thread(target=x.tan)
        other.start()
        other.join()
        time.sleep(0.2)  # for the thread that watches collectives
        assert in_flight("collectives-") == ["all_reduce"]
        graph.capture_end()
        x.cos()
        assert gpu.calls_during_a_capture == 0 and gpu.waits == ["aten.cos.default"]
    """)
    assert ops_behind() == ["aten.sin.default", "aten.tan.default"]


def test_an_extensions_own_capture_is_not_waited_for():
    run("begin_capture()\nx.sin()\nend_capture()\nx.cos()\nassert gpu.calls_during_a_capture == 0")
    assert ops_behind() == ["aten.sin.default"]


def test_waiting_goes_on_after_a_capture_that_failed_or_was_abandoned():
    run("""\
        graph = torch.cuda.CUDAGraph()
        with contextlib.suppress(RuntimeError):
            graph.capture_begin(fails=True)
        x.sin()
        torch.cuda.CUDAGraph().capture_begin()
        end_capture()
        x.cos()
        assert gpu.waits == ["aten.sin.default", "aten.cos.default"]
    """)
