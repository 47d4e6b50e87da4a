"""The `completed` events, by which `fix` knows that a call which failed was made again."""

from harness import write
from traced_forks import events, line, run_traced

from hangbisect.under_test.common.trace_files import WORKAROUND_HEADING

IN_HALVES = "\nimport torch\ndef sin(x):\n    return torch.cat([x[:4].sin(), x[4:].sin()])\n"


def completed(app, *watched):
    ran = run_traced(app, watched=watched)
    assert ran.code == 0, ran.err
    return [event["call"] for event in events("completed")]


def first_shapes(calls, op):
    return [call["args"][0]["shape"] for call in calls if call["op"] == op]


def test_each_size_that_ends_well_at_a_watched_line_is_reported_once():
    app = """\
        import contextlib, torch
        torch.ones(2, 2) @ torch.ones(2, 2)
        for n in [3, 5, 7] * 20:
            with contextlib.suppress(RuntimeError):
                torch.ones(n, 2) @ torch.ones(2 + (n == 7), 2)
    """
    assert first_shapes(completed(app, line(5)), "aten.mm.default") == [[3, 2], [5, 2]]


def test_a_workarounds_pieces_belong_to_the_line_that_called_it_and_its_slices_show_the_whole():
    write("renamed.py", WORKAROUND_HEADING + IN_HALVES)
    calls = completed("import renamed, torch\nx = torch.ones(7)\nrenamed.sin(x)", line(3))
    assert first_shapes(calls, "aten.slice.Tensor") == [[7]]
    assert first_shapes(calls, "aten.sin.default") == [[4], [3]]
    assert {tuple(call["lines"]) for call in calls} == {(line(3),)}


def test_a_users_own_file_named_workaround_keeps_its_lines():
    write("workaround.py", IN_HALVES)
    calls = completed("import workaround, torch\nworkaround.sin(torch.ones(7))", line(4, "workaround.py"))
    assert first_shapes(calls, "aten.sin.default") == [[4], [3]]


def test_a_backward_op_is_watched_by_its_forward_line_and_an_op_by_its_name():
    app = """\
        import torch
        x = torch.ones(3, requires_grad=True)
        y = x.tanh()
        y.exp().sum().backward()
    """
    ops = [call["op"] for call in completed(app, line(3), "aten.ones.default")]
    assert "aten.tanh_backward.default" in ops and "aten.ones.default" in ops and "aten.exp.default" not in ops


def test_an_op_with_ever_new_sizes_does_not_crowd_out_the_others():
    app = "import torch\n[torch.empty(n) for n in range(3000)], torch.ones(1)"
    ops = [call["op"] for call in completed(app, line(2))]
    assert len(ops) < 2100 and ops[-1] == "aten.ones.default"
