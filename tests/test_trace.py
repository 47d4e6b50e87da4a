"""`trace`, on real programs with SIMULATED faults planted under the dispatcher."""

import signal
from pathlib import Path

from harness import NO_CPU_FLAGS, as_json, hangbisect, simulate_reboot, started, wait_until, write

from hangbisect.inputs.load import load
from hangbisect.scripts.kinds import describe
from hangbisect.tracer import ring

TRACE = (*NO_CPU_FLAGS, "--device", "cpu", "--out", "out", "--timeout", 2)


def planted(op, condition, action="time.sleep(600)"):
    """`condition` sees the kernel's arguments as `a`."""
    return write(
        "setup.py",
        f"""
        import os, time, torch, warnings
        warnings.simplefilter("ignore")
        library, real = torch.library.Library("aten", "IMPL"), torch.library.get_kernel("aten::{op}", "CPU")
        def faulty(keys, *a, **named):
            if {condition}:
                {action}
            return real.call_boxed(keys, *a, **named)
        library.impl("{op}", faulty, "CPU", with_keyset=True)
        """,
    )


def traced(app, *options):
    return as_json("trace", *TRACE, *options, "--", "python", write("app.py", app))


def test_a_server_that_idles_and_then_hangs_in_a_worker_thread():
    app = """\
        import threading, time, torch
        layers = torch.nn.Linear(16, 20), torch.nn.Linear(20, 40)
        def work():
            with torch.inference_mode():
                h = layers[0](torch.ones(3, 16))
                layers[1](h)
        time.sleep(3)
        threading.Thread(target=work).start()
    """
    ran = traced(app, "--setup", planted("addmm", "a[2].shape[1] > 32"))
    assert ran.code == 1 and ran.json["trace"]["suspect"]["line"].endswith("app.py:6")
    assert ran.finding["smallest"]["dims"] == {"batch": 1, "tokens": 1, "out": 33, "in": 1}
    assert ran.finding["confirmed"] and ran.json["trace"]["reproduced"]


def test_a_crash_in_an_op_with_no_command_keeps_dims_that_must_agree():
    app = "import torch\ntorch.nn.LayerNorm(40)(torch.ones(5, 40))"
    ran = traced(app, "--setup", planted("native_layer_norm", "a[0].shape[-1] > 32", "os.abort()"))
    assert (ran.json["trace"]["verdict"], ran.finding["verdict"]) == ("crash", "crash")
    assert "[33], t1, t2" in Path(ran.finding["repro"]).read_text()
    assert sorted(ran.finding["smallest"]["dims"].values()) == [1, 33]


def test_an_error_in_an_op_is_followed():
    setup = planted("cumsum", "len(a[0]) > 8", "raise RuntimeError('CUDA error: invalid argument')")
    ran = traced("import torch\ntorch.ones(20).cumsum(0)", "--setup", setup)
    assert (ran.code, ran.finding["verdict"], ran.finding["smallest"]["dims"]) == (1, "error", {"d0": 9})


def test_an_op_that_passes_alone_is_replayed_after_the_ops_before_it():
    setup = planted(
        "cumsum", "a[1] == 0 and os.environ.update(SEEN='1') or a[1] and 'SEEN' in os.environ", "os.abort()"
    )
    app = "import torch\nx = torch.ones(4, 6)\nx.sin()\nx.cumsum(0)\nx.cos()\nx.cumsum(1)"
    steps = traced(app, "--setup", setup).finding["smallest"]["steps"]
    assert [(step["params"]["target"], step["params"]["args"][1]) for step in steps] == [
        ("cumsum.default", 0),
        ("cumsum.default", 1),
    ]


def test_a_hang_that_needs_more_than_shapes_is_called_that():
    app = "import torch\nx = torch.full([5], 7.0)\nx.cumsum(0)"
    ran = traced(app, "--setup", planted("cumsum", "a[0][0] == 7"))
    assert (ran.code, ran.json["trace"]["reproduced"], ran.finding["repro"]) == (1, False, None)
    assert "needs more than shapes" in ran.finding["notes"][0] and 'app.py", line 3' in ran.finding["stack"]
    assert ran.json["trace"]["last_ops"][0]["op"] == "aten.full.default"


def test_after_a_simulated_power_cut_resume_names_the_suspect():
    setup = planted("cumsum", "os.path.exists('armed')", "open('stuck', 'w'); time.sleep(600)")
    app, armed = write("app.py", "import torch\ntorch.ones(9).sin().cumsum(0)"), write("armed", "")
    with started("trace", *TRACE[:-1], 500, "--no-shrink", "--setup", setup, "--", "python", app) as tool:
        wait_until(Path("stuck").exists)
        tool.send_signal(signal.SIGKILL)
    armed.unlink()
    simulate_reboot()
    for unsynced in Path("out/trace").glob("ring-*"):
        unsynced.write_bytes(bytes(ring.SLOTS * ring.SLOT_BYTES))
    ran = as_json("resume", "out")
    assert (ran.code, ran.json["trace"]["suspect"]["op"]) == (1, "aten.cumsum.default")


def test_a_healthy_program_keeps_its_input_output_and_sitecustomize_and_leaves_a_list():
    app = """
        import builtins, sys, torch
        print(input(), builtins.own_site)
        print("to stderr", file=sys.stderr)
        x = torch.full([2, 3, 8, 8], 123456.0, requires_grad=True)
        torch.nn.Conv2d(3, 4, 3, stride=2)(x).flatten(1).softmax(-1).sum().backward()
        torch.compile(lambda t: t.tan(), backend="eager", fullgraph=True)(x)
        for _ in range(3000):
            x.detach().transpose(1, 2)[:, ::2].abs()
    """
    site = write("site/sitecustomize.py", "import builtins\nbuiltins.own_site = 'mine'").parent
    command = ("trace", *TRACE, "--", "python", write("app.py", app))
    ran = hangbisect(*command, input="typed\n", env={"PYTHONPATH": str(site)})
    assert (ran.code, ran.out.splitlines()[0]) == (0, "typed mine") and "to stderr" in ran.err
    cases = [describe(entry.case) for entry in load("out/shapes.toml", {}).entries]
    assert "conv 2x3x8x8 fp32 out_channels=4 stride=2x2 padding=0x0" in cases and "softmax 2x36 fp32" in cases
    assert len(cases) == len(set(cases)) < 20
    assert sum(path.stat().st_size for path in Path("out").rglob("*")) < 3 * 2**20
    assert {case["verdict"] for case in as_json("scan", "out/shapes.toml", "--device", "cpu").json["cases"]} == {
        "pass"
    }


def test_a_program_that_fails_before_torch_is_not_blamed_on_the_gpu():
    ran = traced("raise SystemExit('bad arguments')")
    assert (ran.code, ran.json["findings"]) == (125, [])


def test_ctrl_c_goes_to_the_program_and_the_list_is_saved():
    app = """
        import time, torch
        torch.ones(3).sin()
        try:
            open("ready", "w")
            time.sleep(600)
        finally:
            print("bye")
    """
    with started("trace", *TRACE, "--", "python", write("app.py", app)) as tool:
        wait_until(Path("ready").exists)
        tool.send_signal(signal.SIGINT)
        out, _ = tool.communicate(timeout=60)
    assert tool.returncode == 130 and "bye" in out and "sin.default" in Path("out/shapes.toml").read_text()
