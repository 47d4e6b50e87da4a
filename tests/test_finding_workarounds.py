"""Finding a workaround for an op. Every fault is SIMULATED, and raises in place of a hang."""

import functools
import hashlib
import itertools
from types import SimpleNamespace

import pytest
from harness import render
from msgspec.structs import replace
from workaround_cases import (
    ATTENTION,
    CONV,
    CPU,
    FLAG,
    FLASH,
    GAPPED,
    GPU,
    GROUP_NORM,
    LINEAR,
    NO_ARGUMENT,
    PAD_BACKWARD,
    RECORDED_FLASH,
    USELESS_FLAGS,
    aten,
    planted,
    products,
    tensor,
)

from hangbisect import make_case
from hangbisect.commands.steps.op_workarounds import with_workaround_files
from hangbisect.model.case import Change
from hangbisect.model.outcome import Outcome
from hangbisect.model.workaround import Workaround
from hangbisect.ops.spec import ScriptContext
from hangbisect.remedies.for_an_op import case_to_work_on, for_a_replay, suggested_by_a_search
from hangbisect.search.evidence import Answer
from hangbisect.search.search import Search
from hangbisect.search.space import Effort, Space


def suggestions(start, passed, cures=(), failed=()):
    seen = {Answer.PASSES: passed, Answer.FAILS: [start, *failed]}
    return [
        group[0] for group in suggested_by_a_search(start, False, SimpleNamespace(cures=cures, sizes_that=seen.get))
    ]


class Bench:
    """Stands in for the probing of a run."""

    def __init__(self, forked, setup):
        self.forked, self.setup = forked, setup
        self.files, self.verdicts = {}, []

    def attach(self, content):
        digest = hashlib.sha256(content).hexdigest()
        self.files[digest] = content.decode()
        return digest

    def probe(self, case, strictness=None):
        script = render(case, ScriptContext(setup=self.setup))
        _, error = self.forked(script, self.files.get(case.files.get("workaround.py"), ""))
        last_line = error.strip().rpartition("\n")[2]
        verdict = "hang" if "SIMULATED" in last_line else "wrong" if "wrong values" in last_line else "unsupported"
        self.verdicts.append(verdict if error else "pass")
        return Outcome(self.verdicts[-1], message=error, op_seconds=0.001)

    def find(self, start, remedies=(), machine=CPU):
        """Return the workaround, unconfirmed, so that the hangs are those of finding it."""
        start = case_to_work_on(start)
        candidates = functools.partial(for_a_replay, start, remedies, machine is GPU)
        space = with_workaround_files(Space(), start, machine, self.attach)
        effort = Effort(lambda: 75, confirm=False)
        found = Search(start, space, self.probe, effort).find_workaround(candidates)
        assert self.verdicts.pop(0) == "hang"
        return Workaround("", found.change)

    def verify(self, start, change):
        return self.probe(with_workaround_files(Space(), start, CPU, self.attach).verified(start, change))

    @property
    def hangs(self):
        return self.verdicts.count("hang")


@pytest.mark.parametrize(
    ("start", "setup", "words", "hangs"),
    [
        (LINEAR, products("n > 64"), "in pieces of at most 32 output features", 0),
        (LINEAR, products("m > 5"), "in pieces of at most 4 rows", 1),
        (LINEAR, products("k > 20"), "in pieces of at most 16 input features", 1),
        (LINEAR, products("w.dtype == torch.float16"), "in fp32", 1),
        (
            make_case("linear", "97x64", tokens=64),
            products("n % 8"),
            "padded to a multiple of 64 output features",
            1,
        ),
        (CONV, planted(convolution="a[0][0, 0].numel() > 800"), "in pieces of at most 16 in height", 0),
        (ATTENTION, planted(**{FLASH: "len(a[0]) > 8"}), "in pieces of at most 8 samples", 1),
        (ATTENTION, planted(**{FLASH: "a[1].shape[2] > 8"}), "with the math backend", 1),
        (RECORDED_FLASH, planted(**{FLASH: "len(a[0]) > 4"}), "in pieces of at most 4 samples", 0),
        (make_case("softmax", "6x50"), planted(_softmax="a[0].shape[1] > 32"), "put together from simpler ops", 1),
        (
            aten("bmm.default", tensor("d0", "d1", "d2"), tensor("d0", "d2", "d3"), d0=40, d1=2, d2=3, d3=4),
            planted(bmm="len(a[0]) > 32 and a[0].dtype == torch.float32"),
            "in pieces of at most 16 matrices",
            0,
        ),
        (make_case("memcpy", 1000), planted(copy_="a[0].nbytes > 600"), "in pieces of at most 256 bytes", 0),
        (
            PAD_BACKWARD,
            planted(reflection_pad1d_backward="a[0].shape[1] > 65"),
            "in pieces of at most 32 along axis 1",
            0,
        ),
        (GROUP_NORM, planted(native_group_norm="a[0].numel() > 200"), "put together from simpler ops", 0),
        (
            aten("reflection_pad2d.default", GAPPED, [1, 1, 1, 1], d0=5, d1=4, d2=4),
            planted(reflection_pad2d="not a[0].is_contiguous()"),
            "on a contiguous copy",
            0,
        ),
    ],
)
def test_a_way_is_found_from_the_passing_side(forked, start, setup, words, hangs):
    bench = Bench(forked, setup)
    assert (bench.find(start).description, bench.hangs) == (words, hangs)


def test_a_librarys_batch_norm_is_worked_around_in_the_op_that_chooses_it():
    vector = tensor("d0")
    start = aten("miopen_batch_norm.default", tensor(3, "d0", 5), *[vector] * 4, True, 0.1, 1e-5, d0=4)
    ((first,),) = itertools.islice(for_a_replay(case_to_work_on(start), (), True, None), 1)
    assert (str(first), first.patches[0].hooks[0].ops[0]) == ("with torch's own kernel", "batch_norm.default")


def test_a_flag_is_found_in_a_group_at_one_hang(forked):
    bench = Bench(forked, products("os.environ.get('HSA_ENABLE_SDMA') != '0'"))
    found = bench.find(LINEAR, remedies=[USELESS_FLAGS[0], FLAG, USELESS_FLAGS[1]])
    assert (found.change, found.hooks, bench.hangs) == (FLAG, (), 1)


def test_an_op_that_pieces_would_change_is_not_cut(forked):
    bench = Bench(forked, planted(cumsum="len(a[0]) > 32"))
    start = aten("cumsum.default", tensor("d0"), 0, d0=50)
    assert not any(bench.verify(start, change).passed for change in suggestions(start, [start.resized({"d0": 32})]))
    assert bench.hangs == 0


def test_what_a_search_suggests_passes_and_the_least_harmful_comes_first(forked):
    bench = Bench(forked, products("n > 64 and w.dtype == torch.float16"))
    passed = [LINEAR.resized(dims) for dims in ({"out": 64}, {"out": 8}, {"out": 64, "in": 1, "tokens": 1})]
    found = suggestions(LINEAR, passed, [Change({}, {"dtype": "fp32"})])
    assert list(map(str, found)) == ["in pieces of at most 64 output features", "in fp32"]
    assert all(bench.verify(LINEAR, change).passed for change in found)


def test_a_pass_is_not_trusted_above_a_failure(forked):
    bench, start = Bench(forked, products("n % 2")), make_case("linear", "67x8", tokens=8)
    passed, failed = [start.resized({"out": out}) for out in (64, 72)], [start.resized({"out": 3})]
    (found,) = suggestions(start, passed, failed=failed)
    assert str(found) == "padded to a multiple of 8 output features" and bench.verify(start, found).passed


@pytest.mark.parametrize(("slow", "chosen"), [(1.2, "in pieces of at most 64 output features"), (3, "in fp32")])
def test_more_harm_is_accepted_only_for_clearly_more_speed(slow, chosen):
    def probe(case, strictness):
        text = case.files.get("workaround.py", "")
        fails = not text and case.dims["out"] > 64 and case.choices["dtype"] == "fp16"
        return Outcome("hang" if fails else "pass", op_seconds=slow if "now in pieces" in text else 1)

    space = with_workaround_files(Space(remedies=(Change({}, {"dtype": "fp32"}),)), LINEAR, CPU, bytes.decode)
    search = Search(LINEAR, space, probe, Effort(lambda: 75))
    search.reproduce()
    search.run(functools.partial(suggested_by_a_search, LINEAR, False))
    assert str(search.conclusion().workaround) == chosen


def test_the_cpu_is_the_last_resort_and_only_sizeless_methods_serve_saved_inputs():
    start = replace(aten("erf.default", tensor("d0"), dtype="fp16", d0=99), files={"inputs.pt": "0"})
    groups = for_a_replay(start, (), True, SimpleNamespace(sizes_that=lambda answer: []))
    assert [str(change) for group in groups for change in group] == ["in fp32", "on the CPU"]


@pytest.mark.parametrize(
    ("start", "op"),
    [
        (CONV, "convolution_backward"),
        (
            aten("native_layer_norm.default", tensor("d0", 8), [8], tensor(8), NO_ARGUMENT, 1e-5, d0=9),
            "native_layer_norm_backward",
        ),
    ],
)
def test_wrong_gradients_are_noticed(forked, start, op):
    setup = planted(**{op: "False"}).replace(
        "return real.call_boxed(keys, *a,", "return real.call_boxed(keys, a[0] * 8 / a[0].itemsize, *a[1:],"
    )
    bench = Bench(forked, setup)
    outcome = bench.verify(start, Change({}, {}))
    assert "wrong values: the gradient of input 1" in outcome.message


@pytest.mark.parametrize(
    ("start", "function", "fails"),
    [
        (LINEAR, "torch.nn.functional.linear", "len(a[1]) > 64"),
        (CONV, "torch.nn.functional.conv2d", "a[0].shape[2] > 32"),
        (make_case("softmax", "40x5"), "torch.softmax", "len(a[0]) > 32"),
        (ATTENTION, "torch.nn.functional.scaled_dot_product_attention", "len(a[0]) > 8"),
    ],
)
def test_a_function_that_python_code_has_replaced_is_wrapped_too(forked, start, function, fails):
    body = f"    assert not {fails}, 'SIMULATED'\n    return real(*a, **named)\n"
    setup = f"def faulty(*a, real={function}, **named):\n{body}"
    bench = Bench(forked, f"{setup}{function} = faulty")
    passed = [start.resized({dim: size}) for dim, size in (("out", 64), ("height", 32), ("rows", 32), ("batch", 8))]
    passed = [case for case in passed if bench.probe(case).passed]
    (found,) = suggestions(start, passed)
    assert str(found).startswith("in pieces") and bench.verify(start, found).passed
