"""Finding a workaround for an op. Every fault is SIMULATED, and raises in place of a hang."""

import hashlib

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
from hangbisect.codegen.workaround_file import workaround_text
from hangbisect.model.case import Change
from hangbisect.model.outcome import Outcome
from hangbisect.ops.spec import ScriptContext
from hangbisect.remedies.find import find_workaround


class Bench:
    """Stands in for the probing of a run."""

    def __init__(self, forked, setup):
        self.forked, self.setup = forked, setup
        self.files, self.verdicts = {}, []

    def attach(self, content):
        digest = hashlib.sha256(content).hexdigest()
        self.files[digest] = content.decode()
        return digest

    def probe(self, case):
        script = render(case, ScriptContext(setup=self.setup))
        _, error = self.forked(script, self.files.get(case.files.get("workaround.py"), ""))
        last_line = error.strip().rpartition("\n")[2]
        verdict = "hang" if "SIMULATED" in last_line else "wrong" if "wrong values" in last_line else "unsupported"
        self.verdicts.append(verdict if error else "pass")
        return Outcome(self.verdicts[-1], message=error, op_seconds=0.001)

    def find(self, start, passed=(), cures=(), remedies=(), may_hang=True, **more):
        assert self.probe(start).failed
        self.verdicts.clear()
        options = {"machine": CPU, "probe": self.probe, "attach": self.attach, "may_hang": may_hang}
        return find_workaround(start, passed=passed, cures=cures, remedies=remedies, **options, **more)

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
        (RECORDED_FLASH, planted(**{FLASH: "len(a[0]) > 4"}), "in pieces of at most 4 samples", 1),
        (RECORDED_FLASH, planted(**{FLASH: "a[0].stride(2) > 8"}), "with the math backend", 0),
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
        (GROUP_NORM, planted(native_group_norm="a[0].numel() > 200"), "in pieces of at most 8 along axis 1", 0),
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


def test_a_librarys_batch_norm_is_verified_through_the_op_that_chooses_it(forked):
    bench, vector = Bench(forked, ""), tensor("d0")
    start = aten("miopen_batch_norm.default", tensor(3, "d0", 5), *[vector] * 4, True, 0.1, 1e-5, d0=4)
    options = {"passed": (), "cures": (), "remedies": (), "may_hang": True, "probe": bench.probe}
    on_cpu = lambda content: bench.attach(content.replace(b"'cuda'", b"'cpu'"))  # noqa: E731
    found = find_workaround(start, machine=GPU, attach=on_cpu, **options)
    assert (found.description, found.hooks[0].ops[0], bench.verdicts) == (
        "with torch's own kernel",
        "batch_norm.default",
        ["pass"],
    )


def test_a_flag_is_found_in_a_group_at_one_hang(forked):
    bench = Bench(forked, products("os.environ.get('HSA_ENABLE_SDMA') != '0'"))
    found = bench.find(LINEAR, remedies=[USELESS_FLAGS[0], FLAG, USELESS_FLAGS[1]])
    assert (found.change, found.hooks, bench.hangs) == (FLAG, (), 1)


def test_an_op_that_pieces_would_change_is_not_cut(forked):
    bench = Bench(forked, planted(cumsum="len(a[0]) > 32"))
    start = aten("cumsum.default", tensor("d0"), 0, d0=50)
    assert bench.find(start, passed=[start.resized({"d0": 32})], may_hang=False) is None
    assert bench.hangs == 0


def test_what_a_search_suggests_costs_no_hang_and_the_least_harmful_is_kept(forked):
    bench = Bench(forked, products("n > 64 and w.dtype == torch.float16"))
    passed = [LINEAR.resized(dims) for dims in ({"out": 64}, {"out": 8}, {"out": 64, "in": 1, "tokens": 1})]
    found = bench.find(LINEAR, passed, [Change({}, {"dtype": "fp32"})], may_hang=False)
    assert (found.description, bench.verdicts) == ("in pieces of at most 64 output features", ["pass", "pass"])
    assert workaround_text([found], CPU) in bench.files.values()


def test_a_pass_is_not_trusted_above_a_failure(forked):
    bench, start = Bench(forked, products("n % 2")), make_case("linear", "67x8", tokens=8)
    passed, failed = [start.resized({"out": out}) for out in (64, 72)], [start.resized({"out": 3})]
    found = bench.find(start, passed, may_hang=False, failed=failed)
    assert (found.description, bench.hangs) == ("padded to a multiple of 8 output features", 0)


@pytest.mark.parametrize(("slow", "words"), [(1.2, "in pieces of at most 64 output features"), (3, "in fp32")])
def test_more_harm_is_accepted_only_for_clearly_more_speed(slow, words):
    def probe(case):
        return Outcome("pass", op_seconds=slow if "in_pieces" in case.files["workaround.py"] else 1)

    suggestions = {
        "passed": [LINEAR.resized({"out": 64})],
        "cures": [Change({}, {"dtype": "fp32"})],
        "remedies": (),
    }
    found = find_workaround(LINEAR, **suggestions, machine=CPU, probe=probe, attach=bytes.decode, may_hang=False)
    assert found.description == words


def test_the_cpu_is_the_last_resort_and_only_sizeless_methods_serve_saved_inputs():
    texts = []

    def probe(case):
        texts.append(case.files["workaround.py"])
        return Outcome("pass" if "on_cpu" in texts[-1] else "hang")

    start = replace(aten("erf.default", tensor("d0"), dtype="fp16", d0=99), files={"inputs.pt": "0"})
    options = {"passed": [start.resized({"d0": 8})], "cures": (), "remedies": (), "may_hang": True}
    assert (
        find_workaround(start, **options, machine=GPU, probe=probe, attach=bytes.decode).description == "on the CPU"
    )
    assert len(texts) == 2 and not any("in_pieces" in text for text in texts)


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
    outcome = bench.probe(replace(start, files={"workaround.py": bench.attach(b"")}))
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
    assert bench.find(start, passed, may_hang=False).description.startswith("in pieces") and bench.hangs == 0
