"""A traced program's signals, exceptions, descriptors and results are its own, and none of its code runs twice."""

import textwrap
from pathlib import Path

import pytest
from harness import write
from torch_forks import run_forked
from traced_forks import events, line, records, run_in_a_new_python, run_traced

from hangbisect.under_test.common import ring, trace_files

WAITING_OP = """\
import time, torch
library = torch.library.Library("mine", "DEF")
library.define("wait(Tensor x) -> Tensor")
library.impl("wait", lambda x: time.sleep(600), "CPU")
"""


def printed(app, **config):
    ran = run_traced(app, **config)
    assert ran.code == 0, ran.err
    return ran.out


def assert_same_as_untraced(app, **config):
    untraced = run_forked(textwrap.dedent(app))
    assert untraced.code == 0 and untraced.out, untraced.err
    assert printed(app, **config) == untraced.out


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("error", ["TimeoutError", "RuntimeError", "KeyboardInterrupt"])
def test_what_a_signal_handler_raises_arrives_and_is_no_ops_error(error, check):
    app = f"""\
        import itertools, signal, torch
        def give_up(number, frame):
            raised.append(number)
            raise {error}
        signal.signal(signal.SIGALRM, give_up)
        raised, arrived, sizes = [], 0, itertools.count(1)
        for attempt in range(60):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001 + attempt / 20_000)
                while len(raised) <= attempt:  # new cases and known ones
                    torch.ones(next(sizes) if attempt % 2 else 1, 8).t().exp()
            except {error}:
                arrived += 1
        print(arrived, signal.getsignal(signal.SIGALRM) is give_up is signal.signal(signal.SIGALRM, print))
    """
    assert printed(app, check=check) == "60 True\n"
    assert {slot.state for slot in records()} == {ring.DONE} and events("raised") == []


def test_an_alarm_ends_an_op_that_waits():
    app = """\
        import signal
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            torch.ops.mine.wait(torch.ones(1))
        except ZeroDivisionError:
            print("arrived")
    """
    assert printed(WAITING_OP + textwrap.dedent(app), check=True) == "arrived\n" and events("raised") == []


def test_a_program_may_close_every_descriptor_and_reuse_the_numbers():
    app = """\
        import os, signal, torch
        torch.ones(1)
        os.closerange(3, 2**16)
        files = [open(f"own{n}", "w") for n in range(8)]
        if not os.fork():
            torch.ones(2)
            os.kill(os.getpid(), signal.SIGURG)
            for file in files:
                print("mine", file=file, flush=True)
            os.abort()
        os.wait()
    """
    printed(app)
    assert [path.read_text() for path in Path().glob("own*")] == ["mine\n"] * 8
    assert any("Aborted" in path.read_text() for path in Path("record").glob("dump-*"))


@pytest.mark.parametrize("taking", ["pass", "signal.signal(signal.SIGURG, print)", "faulthandler.register(23)"])
def test_a_program_that_handles_the_signal_for_stacks_is_not_sent_it(taking):
    app = f"import faulthandler, os, signal\n{taking}\nos.fork() or os._exit(0)\nprint(os.getpid(), os.wait()[0])"
    may_signal = [trace_files.prints_stacks_on_signal("record", int(pid)) for pid in printed(app).split()]
    assert may_signal == [taking == "pass"] * 2


def test_a_programs_own_faulthandler_prints_its_crash_and_the_op_stays_in_the_ring():
    app = WAITING_OP.replace("time.sleep(600)", "os.abort()") + textwrap.dedent("""\
        import faulthandler, os
        if not faulthandler.is_enabled():
            faulthandler.enable()
        if not os.fork():
            torch.ops.mine.wait(torch.ones(1))
        os.wait()
    """)
    assert "Fatal Python error: Aborted" in run_traced(app).err
    assert [slot.record["op"] for slot in records() if slot.state == ring.IN_FLIGHT] == ["mine.wait.default"]


def test_a_programs_own_profile_functions_stay_and_its_threads_are_still_traced():
    app = """\
        import sys, threading, torch
        own = lambda *_: None
        print(sys.getprofile())
        threading.setprofile(own)
        thread = threading.Thread(target=lambda: print(torch.ones(1).cumsum(0).item(), sys.getprofile() is own))
        thread.start()
        thread.join()
    """
    assert printed(app) == "None\n1.0 True\n"
    assert [slot.record["op"] for slot in records()].count("aten.cumsum.default") == 1


MODEL = """\
import collections, torch
class Box(torch.nn.Module):
    loud = property(lambda self: print("ran") or self.w)
    def __getitem__(self, index): return print("ran") or self.w
    def __neg__(self): return print("ran") or self.w
class Loud(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args, kwargs=None):
        print("ran")
        return func(box.w, *args[1:], **kwargs or {})
box = Box()
box.w = torch.nn.Parameter(torch.ones(4))
stored, loud = {"key": [box]}, torch.ones(4).as_subclass(Loud)
lazy = (print("ran") or t for t in [box.w])
"""


@pytest.mark.parametrize(
    ("tensor", "is_named"),
    [
        ("stored['key'][0].w[: box.w.shape[0] - 1]", True),
        ("torch.rand(2**2).double()", True),
        ("box.loud", False),
        ("box[0]", False),
        ("(-box)", False),
        ("loud.abs()", False),
        ("torch.cat(list(lazy))", False),
    ],
)
def test_a_failed_composite_op_is_named_if_that_runs_none_of_the_programs_code(tensor, is_named):
    ran = run_traced(f"{MODEL}{tensor}.quantile(q=1.5)")
    assert ran.out == ("" if is_named else "ran\n") and "quantile() q must be" in ran.err
    assert [event["call"]["op"] for event in events("raised")] == (["aten.quantile.scalar"] if is_named else [])


def test_overrides_of_torchs_are_called_as_often_as_untraced():
    app = """\
        import torch
        class Counted(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                print("subclass", func.__name__)
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs or {})
        class Mode(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                print("mode", func.__name__)
                return func(*args, **kwargs or {})
        class Net(torch.nn.Linear):
            named_modules = lambda self, *a, **k: print("named") or []
        x, net = torch.ones(2, requires_grad=True).as_subclass(Counted), Net(2, 2)
        (net(x) * x).sum().backward()
        with Mode():
            net(torch.ones(2)).sum().backward()
            torch.nn.functional.normalize(x, dim=0)
        script = torch.jit.CompilationUnit("def f(x): return x * 2\\n").f
        with Mode():
            script(x)
    """
    assert_same_as_untraced(app, check=True)


def test_version_counters_move_as_they_do_untraced():
    app = """\
        import torch
        library = torch.library.Library("mine", "DEF")
        library.define("double_(Tensor(a!) x) -> ()")
        library.impl("double_", lambda x: x.mul_(2) is None or None, "CPU")
        for options in ({"foreach": True}, {"foreach": False}, {"fused": True}):
            for kind in (torch.optim.SGD, torch.optim.AdamW):
                weight = torch.nn.Parameter(torch.ones(3))
                weight.grad = torch.ones(3)
                kind([weight], lr=0.1, **options).step()
                print(weight._version)
        x, norm = torch.ones(2, 3), torch.nn.BatchNorm1d(3)
        torch.ops.mine.double_(x)
        torch._foreach_zero_([x])
        torch.add(norm(x).detach(), 1, out=x)
        with torch.inference_mode():
            torch._foreach_add_([x, torch.ones(1)], 1)
        print(x._version, norm.running_mean._version)
    """
    assert_same_as_untraced(app, check=True)


def test_the_ops_inside_a_wrapper_subclass_are_recorded_and_another_subclasss_op_is_recorded_itself():
    app = """\
        import torch
        class Packed(torch.Tensor):
            def __new__(cls, inner):
                made = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=torch.float32)
                made.inner = inner
                return made
            @classmethod
            def __torch_dispatch__(cls, func, types, args, kwargs=None):
                return args[0].inner.cumsum(0)
        class Tagged(torch.Tensor):
            @classmethod
            def __torch_dispatch__(cls, func, types, args, kwargs=None):
                with torch.utils._mode_utils.no_dispatch():
                    return func(*args)
        Packed(torch.ones(3, dtype=torch.int8)).sin()
        torch.Tensor._make_subclass(Tagged, torch.ones(3)).cos()
    """
    printed(app)
    ops = {slot.record["op"]: slot.record for slot in records()}
    assert ops["aten.cumsum.default"]["args"][0]["dtype"] == "int8" and "aten.sin.default" not in ops
    assert ops["aten.cos.default"]["lines"] == [line(16)]


def test_a_function_is_compiled_once_as_it_is_untraced():
    app = """\
        import torch
        def backend(graph, inputs):
            print("compiled", len(graph.graph.nodes))
            return graph
        def step(x):
            y = x.sin()
            print(y.sum().item())
            return y.cos()
        step = torch.compile(step, backend=backend)
        for _ in range(3):
            step(torch.ones(3))
    """
    assert_same_as_untraced(app)


def test_a_triton_kernels_grid_function_is_called_once():
    """A FAKE Triton, with the real one's way of launching."""
    launcher = "class JITFunction:\n    fn = print\n    def run(self, *, grid):\n"
    write("triton/runtime/jit.py", launcher + "        print(grid({}) if callable(grid) else grid)")
    app = "from triton.runtime import jit\njit.JITFunction().run(grid=lambda meta: print('grid') or (4,))"
    assert printed(app) == "grid\n(4,)\n" and records()[-1].record["kwargs"] == {"grid": [4]}


def test_a_record_says_how_often_its_case_had_ended_well_in_that_process():
    app = """\
        import os, torch
        for size in (2, 3, 2, 2):
            torch.ones(size).cumsum(0)
        if not os.fork():
            torch.ones(2).cumsum(0)
            os._exit(0)
        os.wait()
    """
    printed(app)
    counts = [slot.record["passed_before"] for slot in records() if slot.record["op"] == "aten.cumsum.default"]
    assert counts == [0, 0, 1, 2, 0]


def test_threads_that_began_before_another_imported_torch_are_traced():
    app = """\
        import sys, threading
        assert sys.getprofile() is None
        imported = threading.Event()
        def first():
            global torch
            import torch
            imported.set()
        def second():
            imported.wait()
            torch.ones(1).tan()
        threads = [threading.Thread(target=work) for work in (second, first)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        torch.ones(1).cos()
        assert sys.getprofile() is None
    """
    run_in_a_new_python(app)
    assert [slot.record["op"] for slot in records()][2::2] == ["aten.tan.default", "aten.cos.default"]


def test_subclasses_and_scripted_modules_work_and_the_checks_warnings_stay_its_own():
    app = """
        import torch, warnings
        from torch.nn.attention.bias import causal_lower_right
        causal_lower_right(3, 5)
        torch.jit.script(torch.nn.ReLU())(torch.ones(2))
        print(torch.nn.LazyLinear(3)(torch.ones(2, 4)).shape)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.ones(1).std()
        print(len(caught))
    """
    ran = run_traced(app, check=True)
    assert ran.out == "torch.Size([2, 3])\n1\n", ran.err
