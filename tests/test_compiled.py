"""Compiled code under `--check`, and the remedies for it. Every miscompile here is SIMULATED."""

import json
from pathlib import Path
from textwrap import dedent

import pytest
from traced_forks import events, line, records, run_traced
from workaround_cases import CPU, file_for

from hangbisect.diagnosis.failure import Failure
from hangbisect.model.call import Call, Region
from hangbisect.remedies import fast_paths
from hangbisect.remedies.for_compiled_code import remedies_for_compiled_code
from hangbisect.under_test.common import trace_files

# A backend like aot_eager, with one op decomposed as `wrong` says. It needs no C++ compiler.
MISCOMPILED = """
import torch
from torch._dynamo.backends.common import aot_autograd
from functorch.compile import make_boxed_func
aten = torch.ops.aten
def aot_faulty(graph, inputs):
    return aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), decompositions={wrong})(graph, inputs)
class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)
    def forward(self, x):
        return self.norm(self.fc(x)).tanh()
torch.manual_seed(0)
block, x = Block(), torch.randn(16, 8, requires_grad=True)
with torch.autocast("cpu", enabled={autocast}):
    y = torch.compile(block, backend=aot_faulty)(x * 2)
y.square().sum().backward()
print(y.sum().item(), x.grad.sum().item(), block.norm.running_mean.sum().item(), torch.rand(1).item())
"""


def wrong_values(kind="wrong"):
    lines = [line for path in Path("record").glob("values-*") for line in path.read_text().splitlines()]
    return [value for value in map(json.loads, lines) if value["kind"] == kind]


@pytest.mark.parametrize(
    ("wrong", "op", "named"),
    [
        ("{aten.tanh.default: torch.sin}", "compiled forward", "result tanh"),
        ("{aten.tanh_backward.default: torch.mul}", "compiled backward", "gradient of "),
    ],
)
def test_a_wrong_decomposition_is_found_in_values_and_in_gradients(wrong, op, named):
    ran = run_traced(MISCOMPILED.format(wrong=wrong, autocast=False), check=True)
    assert ran.code == 0, ran.err
    (value,) = wrong_values()
    assert value["call"]["op"] == op and named in value["words"]
    assert value["call"]["region"]["function"] == "Block.forward in app.py"


def test_a_kernel_of_inductors_is_recorded_and_one_wrong_value_of_it_is_found():
    app = """
        import torch
        from torch._inductor import config, lowering
        config.fx_graph_cache, config.cpp.vec_isa_ok, config.cpp_cache_precompile_headers = False, False, False
        lowering.lowerings[torch.ops.aten.abs.default] = lowering.lowerings[torch.ops.aten.relu.default]
        def size(x): return x.abs() + 1
        torch.compile(size)(torch.arange(-1.0, 100_000).sign())
    """
    ran = run_traced(app, check=True)
    assert ran.code == 0, ran.err
    (value,) = wrong_values()
    assert "element 0 of" in value["words"] and "1 of 100001" in value["words"]
    cases = (slot.record for slot in records())
    (kernel,) = (case for case in cases if case["op"].startswith("cpp_fused_abs"))
    assert kernel["region"]["function"] == "size in app.py" and kernel["lines"][-1] == line(6)


def test_a_healthy_function_raises_no_alarm_and_keeps_its_buffers_and_random_numbers(forked):
    app = MISCOMPILED.format(wrong="{}", autocast=True)
    ran = run_traced(app, check=True)
    assert (ran.code, wrong_values(), events("unchecked")) == (0, [], []), ran.err
    assert ran.out == forked(app)[0]


def test_a_result_that_shares_a_changed_inputs_memory_is_wrong():
    app = """
        import torch
        def aot_aliasing(graph, inputs): return lambda x: (x.add_(1),)
        def step(x):
            y = x + 1
            x.copy_(y)
            return y
        torch.compile(step, backend=aot_aliasing)(torch.ones(3))
    """
    assert run_traced(app, check=True).code == 0
    assert "shares the memory of x" in wrong_values()[0]["words"]


@pytest.mark.parametrize(("use", "found"), [("y.sum().item()", 1), ("hide(y)", 0)])
def test_a_nan_of_a_late_call_is_found_unless_it_is_thrown_away(use, found):
    app = f"""
        import torch
        def aot_plain(graph, inputs):
            def unseen(x):  # as a generated kernel's ops are
                with torch._C._DisableTorchDispatch(): return graph(x)
            return unseen
        root, hide = (torch.compile(f, backend=aot_plain) for f in (lambda x: x.sqrt(), lambda y: y.nan_to_num()))
        for step in range(7):
            y = root(torch.full([3], 5.0 - step))
        {use}
    """
    ran = run_traced(app, check=True)
    assert ran.code == 0, ran.err
    assert [value["call"]["op"] for value in wrong_values("undefined")] == ["compiled forward"] * found


def test_a_function_with_an_effect_runs_once_and_is_named_as_not_checked():
    app = """
        import torch
        @torch.library.custom_op("mine::noisy", mutates_args=())
        def noisy(x: torch.Tensor) -> torch.Tensor:
            print("called")
            return x + 1
        noisy.register_fake(torch.empty_like)
        def custom(x): return noisy(x) * 2
        def drawing(x): return x + torch.rand(3)
        for function in (custom, drawing):
            torch.compile(function, backend="aot_eager")(torch.ones(3))
    """
    assert run_traced(app, check=True).out == "called\n"
    custom, drawing = (event["what"] for event in events("unchecked"))
    assert "custom in app.py" in custom and "noisy" in custom and "random numbers" in drawing


def test_one_function_is_left_to_eager_and_the_other_is_still_compiled(forked):
    app = """
        import workaround, torch
        def backend(graph, inputs): return lambda x: ("compiled",)
        def one(x): return x + 1
        def other(x): return x + 2
        print(*(torch.compile(f, backend=backend, fullgraph=True)(torch.ones(())) for f in (one, other)))
    """
    suspect = Call("cpp_fused_add_0", region=Region("one in script.py"))
    in_eager = remedies_for_compiled_code(suspect, [])[-1]
    assert forked(dedent(app), file_for([in_eager], CPU))[0].splitlines()[-1] == "tensor(2.) compiled"


def test_a_capture_that_fails_before_there_is_a_graph_gets_no_compiling():
    (remedy,) = remedies_for_compiled_code(None, [Call(trace_files.COMPILING)])
    assert "TORCHDYNAMO_DISABLE" in remedy.patches[0].hooks[0].method
    assert remedies_for_compiled_code(None, [Call("aten.mm.default")]) == []


def test_tensors_that_disagree_only_after_the_capture_are_not_the_programs_mistake():
    message = "RuntimeError: self and mat2 must have the same dtype"
    assert Failure("error", message, Call("aten.mm.default")).is_programs_mistake
    assert not Failure("error", message, Call("aten.mm.default", region=Region("f"))).is_programs_mistake
    assert not Failure("error", f"torch._inductor.exc.InductorError: {message}", None).is_programs_mistake


def test_graphed_callables_can_be_done_without(forked):
    (remedy,) = fast_paths.turned_off([Call(trace_files.GRAPH_REPLAY)], "cuda")
    app = "import workaround, torch\nassert torch.cuda.make_graphed_callables(torch.neg, ()) is torch.neg"
    assert forked(app, file_for([remedy], CPU))[1] == ""
