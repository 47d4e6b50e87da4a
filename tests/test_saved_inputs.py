"""Saving an op's tensors and shrinking them. A planted fault is SIMULATED; the errors of torch's own are real."""

import hashlib
import json
import signal
from pathlib import Path

import pytest
from torch_forks import PLANT, run_forked

from hangbisect.codegen.kinds import script_of
from hangbisect.model.call import Call
from hangbisect.model.errors import UsageError
from hangbisect.model.outcome import Outcome, same_failure
from hangbisect.ops.definitions.aten import as_aten, has_invented_inputs
from hangbisect.ops.spec import ScriptContext
from hangbisect.search.saved_values import shrink_inputs
from hangbisect.search.space import Effort

SAVE = """
import json, math, torch
from hangbisect.under_test.checks import saving
def recorded(value):
    if isinstance(value, torch.Tensor):
        return dict(shape=value.shape, stride=value.stride(), dtype=str(value.dtype)[6:], device="cpu")
    return list(map(recorded, value)) if isinstance(value, (list, tuple)) else value
def save(func, *args):
    problem = saving.save_inputs({path!r}, func, args, {{}})
    print(json.dumps([problem, str(func), recorded(args)]))
torch.manual_seed(0)
aten, r = torch.ops.aten, torch.randn
"""


def saved(lines):
    """The case and the file of the call that these lines give to `save`."""
    ran = run_forked(SAVE.format(path=str(Path("saved").absolute())) + lines)
    problem, op, args = json.loads(ran.out.splitlines()[-1])
    assert problem is None
    return as_aten(Call(op, args=args)), Path("saved").read_bytes()


EFFORT = Effort(lambda: 25, confirm=False)


class Runs:
    def __init__(self, setup=None, check=False):
        self.context = ScriptContext(setup=setup and PLANT + setup, check=check)
        self.stored, self.outcomes, self.published = {}, [], []

    def attach(self, data):
        digest = hashlib.sha256(data).hexdigest()
        self.stored[digest] = data
        return digest

    def probe(self, case, strictness):
        for name, digest in case.files.items():
            Path(name).write_bytes(self.stored[digest])
        ran = run_forked(script_of(case, self.context).text)
        message = next((line for line in ran.err.splitlines() if "Error: " in line and line[0] != " "), "")
        verdict = {0: "pass", 1: "error", -signal.SIGALRM: "hang"}.get(ran.code, "crash")
        outcome = Outcome("wrong" if "wrong values" in message else verdict, message=message)
        expected = Outcome("error", message=case.params.get("error", ""))
        if outcome.verdict == "error" and has_invented_inputs(case) and not same_failure(expected, outcome):
            outcome = Outcome("unsupported", message=message)
        self.outcomes.append(outcome)
        return outcome

    def shrunk(self, lines):
        result = shrink_inputs(*saved(lines), self.probe, EFFORT, self.attach, self.published.append)
        assert sum(outcome.failed for outcome in self.outcomes) < 8 and len(self.outcomes) < 100
        assert self.published[-1:] == ([result] if result else [])
        return result


def stalls(op, condition):
    """It ends as a process does that has run out of time."""
    return f"import signal\nplant({op!r}, lambda y, a: ({condition}) and signal.raise_signal(signal.SIGALRM))"


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (
            "ids = torch.randint(40, (6, 40)); ids[4, 7] = 40; save(aten.embedding.default, r(40, 16), ids)",
            "an index of 40, in a table of 40 rows",
        ),
        (
            "y = torch.full([7], -100); y[5] = 7; save(aten.nll_loss_forward.default, r(7, 7), y, r(7), 1, -100)",
            "a label of 7, with 7 classes",
        ),
        (
            "save(aten.gather.default, r(3, 9), -1, torch.tensor([[0, 8], [2, -1], [1, 1]]))",
            "an index of -1, along an axis of size 9",
        ),
        (
            "i = torch.tensor([-5, 1, 4]); save(aten.index_put_.default, r(5, 6), [i, i + 2], r(3))",
            "an index of 6, along an axis of size 6",
        ),
    ],
)
def test_an_index_out_of_range_ends_at_that_index_and_is_the_programs_mistake(lines, words):
    result = Runs().shrunk(lines)
    assert (result.description, result.programs_mistake, result.smallest.files) == (words, True, {})
    assert sum(size > 1 for size in result.smallest.dims.values()) == 1


def test_a_nan_that_an_eigenvalue_routine_refuses_ends_in_a_tiny_matrix():
    result = Runs().shrunk("x = r(30, 30); x[11] = math.nan; save(aten.linalg_eig.default, x)")
    assert (
        max(result.smallest.dims.values()) <= 2 and "one NaN" in result.description and not result.programs_mistake
    )
    assert result.start.files and 'float("nan")' in script_of(result.smallest, ScriptContext()).text


def test_a_nan_among_probabilities_is_all_that_is_left():
    result = Runs().shrunk(
        "p = r(9, 700).softmax(1).bfloat16(); p[6, 345] = math.nan; save(aten.multinomial.default, p, 1)"
    )
    assert (result.description, result.smallest.size) == ("one NaN", 1)


def test_a_hang_that_needs_a_value_and_a_size_keeps_both_and_the_strides():
    runs = Runs(stalls("mm", "a[0].shape[1] > 12 and a[0].stride(1) > 1 and a[0].max() > 50"))
    result = runs.shrunk("x = r(40, 30).half().T; x[17, 22] = 99; save(aten.mm.default, x, r(40, 50).half())")
    assert (
        result.description == "one value of 99 among zeros, in a tensor of 2x13"
        and result.outcome.verdict == "hang"
    )


def test_a_value_that_does_not_stand_out_is_found_by_scanning():
    result = Runs(stalls("cumsum", "(a[0] == 0.5).any()")).shrunk(
        "x = r(6, 90); x[4, 31] = 0.5; save(aten.cumsum.default, x, 1)"
    )
    assert (result.description, result.smallest.size) == ("a value of 0.5", 1)


def test_wrong_values_that_need_much_data_keep_it_beside_the_script():
    runs = Runs("plant('tanh', lambda y, a: len(y) > 256 and y.masked_fill_(a[0] < -20, 1))", check=True)
    result = runs.shrunk("x = r(270, 1).expand(270, 3); x[100, 0] = -32; save(aten.tanh.default, x)")
    assert (
        result.description == "one value of -32 among zeros, in a tensor of 257x1"
        and result.outcome.verdict == "wrong"
    )
    assert list(result.smallest.files) == ["inputs.bin"]


def test_data_that_passes_or_belongs_to_another_call_gives_nothing():
    runs = Runs()
    assert runs.shrunk("save(aten.mul.Tensor, r(3, 0, 2), r(2, dtype=torch.complex64))") is None
    case, data = saved("save(aten.sin.default, r(5))")
    assert (
        shrink_inputs(case.resized({"d0": 6}), data, runs.probe, EFFORT, runs.attach, runs.published.append) is None
    )
    assert [outcome.verdict for outcome in runs.outcomes] == ["pass"]
    with pytest.raises(UsageError, match="cut short"):
        shrink_inputs(case, data[:-1], runs.probe, EFFORT, runs.attach, runs.published.append)


def test_too_much_data_is_refused_and_leaves_no_older_file():
    path = Path("saved").absolute()
    lines = "save(aten.sin.default, r(1).expand(2**27))\nsave(aten.sin.default, torch.empty(2**26 + 2**18))"
    broadcast, large = map(json.loads, run_forked(SAVE.format(path=str(path)) + lines).out.splitlines())
    assert (broadcast[0], large[0]) == (
        None,
        "they take 257.0 MiB, over the limit of 256 MiB",
    ) and not path.exists()
