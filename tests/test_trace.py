"""`trace`, on real programs with SIMULATED faults planted under the dispatcher."""

import signal
from pathlib import Path
from xml.etree import ElementTree

import pytest
from harness import NO_CPU_FLAGS, as_json, hangbisect, planted, simulate_reboot, started, wait_until, write

from hangbisect.codegen.kinds import describe
from hangbisect.readers.load import load
from hangbisect.under_test.common import ring

TRACE = (*NO_CPU_FLAGS, "--device", "cpu", "--out", "out", "--timeout", 2)
GPU_ERROR = "raise RuntimeError('CUDA error: invalid argument')"


def traced(app, *options):
    return as_json("trace", *TRACE, *options, "--", "python", write("app.py", app))


@pytest.mark.parametrize(("command", "code"), [(["trace"], 0), (["fix"], 0), (["fix", "--check"], 125)])
def test_a_python_that_cannot_be_traced_says_so_and_passes_no_check(command, code):
    ran = hangbisect(*command, *TRACE, "--", "python", "-I", "-c", "pass")
    assert ran.code == code and "no op was traced" in ran.out + ran.err and ("PASS" in ran.out) == (code == 0)


def test_a_hang_in_a_layer_in_a_worker_thread_is_replayed_with_the_programs_settings():
    app = """\
        import threading, torch
        net = torch.nn.ModuleDict({"a": torch.nn.Linear(16, 20), "b": torch.nn.Sequential(torch.nn.Linear(20, 40))})
        net.forward = lambda x: net["b"](net["a"](x))
        torch.set_float32_matmul_precision("medium")
        def work():
            with torch.inference_mode():
                net(torch.ones(3, 16))
        threading.Thread(target=work).start()
    """
    fault = planted("addmm", "a[2].shape[1] > 32 and torch.get_float32_matmul_precision() == 'medium'")
    ran = traced(app, "--setup", fault, "--max-hangs", 3)
    suspect = ran.json["trace"]["suspect"]
    assert ran.code == 1 and suspect["line"].endswith("app.py:3") and suspect["module"] == "b.0"
    assert ran.finding["smallest"]["dims"] == {"batch": 1, "tokens": 1, "out": 33, "in": 1}
    assert ran.finding["smallest"]["switches"]["matmul_precision"] == "medium"


def test_a_crash_in_a_backward_op_behind_a_launcher_names_the_forward_line():
    app = "import torch\ny = torch.nn.LayerNorm(40)(torch.ones(5, 40))\ny.sum().backward()"
    fault = planted("native_layer_norm_backward", "a[0].shape[-1] > 32", "os.abort()")
    ran = traced(app, "--setup", fault, "--launcher", "env FAR=1", "--max-hangs", 3, "--junit", "junit.xml")
    assert (ran.json["trace"]["verdict"], ran.finding["verdict"]) == ("crash", "crash")
    assert ran.json["trace"]["suspect"]["forward_line"].endswith("app.py:2")
    assert sorted(ran.finding["smallest"]["dims"].values()) == [1, 33]
    assert ElementTree.parse("junit.xml").find("testsuite/testcase/failure").get("type") == "crash"


def test_a_caught_error_is_only_listed_unless_it_is_the_gpus():
    app = """\
        import contextlib, torch
        for op in (lambda: torch.ones(2, 3) @ torch.ones(4, 5), lambda: torch.ones(20).cumsum(0)):
            with contextlib.suppress(RuntimeError):
                op()
        open("missing")
    """
    ran = traced(app, "--setup", planted("cumsum", "len(a[0]) > 8", GPU_ERROR), "--no-shrink")
    trace = ran.json["trace"]
    assert trace["suspect"] is None and "FileNotFoundError" in trace["message"]
    assert [op["op"] for op in trace["caught"]] == ["aten.cumsum.default", "aten.mm.default"]
    assert ran.finding["start"]["params"]["target"] == "cumsum.default"


def test_an_error_that_a_composite_op_raises_is_that_ops():
    ran = traced("import torch\nx = torch.ones(4, 3)\nprint(x.flatten().quantile(q=1.5))", "--max-hangs", 1)
    assert ran.json["trace"]["suspect"]["call"] == "aten.quantile.scalar(float32[12], q=1.5)"


def test_an_op_that_passes_alone_is_replayed_after_the_ops_before_it():
    setup = planted(
        "cumsum", "a[1] == 0 and os.environ.update(SEEN='1') or a[1] and 'SEEN' in os.environ", "os.abort()"
    )
    app = "import torch\nx = torch.ones(4, 6)\nx.sin()\nx.cumsum(0)\nx.cos()\nx.cumsum(1)"
    steps = traced(app, "--setup", setup, "--max-hangs", 3).finding["smallest"]["steps"]
    assert [(step["params"]["target"], step["params"]["args"][1]) for step in steps] == [
        ("cumsum.default", 0),
        ("cumsum.default", 1),
    ]


def test_an_op_of_the_programs_own_is_named_and_not_called_a_failing_case():
    app = """\
        import time, torch
        library = torch.library.Library("mine", "DEF")
        library.define("mix(Tensor x) -> Tensor")
        library.impl("mix", lambda x: time.sleep(600), "CPU")
        torch.ops.mine.mix(torch.ones(7))
    """
    ran = traced(app, "--flag", "FIX=1")
    assert (ran.code, ran.json["trace"]["suspect"]["op"], ran.finding["repro"]) == (1, "mine::mix", None)
    assert 'app.py", line 5' in ran.finding["stack"] and "--flag was not tried" in ran.json["trace"]["notes"][0]
    report = Path("out/report.md").read_text()
    assert report.startswith("# [Issue]: Hang in mine::mix(float32[7])") and "Fails" not in report


@pytest.mark.slow
def test_a_fault_that_needs_its_data_is_shrunk_on_the_saved_inputs():
    app = "import torch\nids = torch.arange(40) % 9\nids[23] = 9\ntorch.nn.Embedding(9, 4)(ids.view(5, 8))"
    finding = traced(app, "--save-inputs", "--no-confirm").finding
    assert finding["programs_mistake"] and "an index of 9, in a table of 9 rows" in finding["data"]
    assert "[Issue]" not in Path("out/report.md").read_text()


def test_check_tells_an_overflow_from_a_wrong_kernel():
    app = """\
        import torch
        net = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3))).half()
        for layer in net: torch.nn.init.constant_(layer.weight, 100)
        net(torch.ones(2, 8).half())
    """
    ran = traced(app, "--check")
    trace = ran.json["trace"]
    assert (ran.code, trace["verdict"], trace["suspect"]["module"], ran.json["findings"]) == (
        1,
        "overflow",
        "1",
        [],
    )
    assert "fp32" in trace["checked"]["fits"] and "[Issue]" not in Path("out/report.md").read_text()


def test_after_a_simulated_power_cut_resume_names_the_suspect():
    setup = planted("cumsum", "True", "open('stuck', 'w'); time.sleep(600)")
    app = write("app.py", "import torch\ntorch.ones(9).sin().cumsum(0)")
    with started("trace", *TRACE[:-1], 500, "--setup", setup, "--", "python", app) as tool:
        wait_until(Path("stuck").exists)
        tool.send_signal(signal.SIGKILL)
    simulate_reboot()
    for unsynced in Path("out/trace").glob("ring-*"):
        unsynced.write_bytes(bytes(ring.SLOTS * ring.SLOT_BYTES))
    ran = as_json("resume", "out", "--max-hangs", 1)
    assert (ran.code, ran.json["trace"]["suspect"]["op"]) == (1, "aten.cumsum.default")


def test_a_healthy_program_stays_as_it_is_and_leaves_a_list():
    app = """
        import builtins, multiprocessing, os, sys, threading, time
        if sys.argv[1:]:
            sys.exit(time.sleep(3))
        import torch
        from concurrent.futures import ThreadPoolExecutor
        sums = ThreadPoolExecutor(4).map(lambda n: torch.ones(2).sum().item(), range(8))
        print(input(), builtins.own_site, sum(sums))
        print("to stderr", file=sys.stderr)
        x = torch.full([2, 3, 8, 8], 123456.0, requires_grad=True)
        torch.nn.Conv2d(3, 4, 3, stride=2)(x).flatten(1).softmax(-1).sum().backward()
        for _ in range(3000):
            x.detach().transpose(1, 2)[:, ::2].abs()
        # Ops that never end, in a process that is ended and in one that calls exec.
        library = torch.library.Library("mine", "DEF")
        library.define("wait(Tensor x) -> Tensor")
        library.impl("wait", lambda x: time.sleep(600), "CPU")
        worker = multiprocessing.get_context("fork").Process(target=torch.ops.mine.wait, args=[x.detach()])
        worker.start()
        threading.Thread(target=torch.ops.mine.wait, args=[x.detach()]).start()
        time.sleep(0.3)
        worker.terminate()
        sys.stdout.flush()
        os.execv(sys.executable, [sys.executable, __file__, "again"])
    """
    site = write("site/sitecustomize.py", "import builtins\nbuiltins.own_site = 'mine'").parent
    command = ("trace", *TRACE, "--", "python", write("app.py", app))
    ran = hangbisect(*command, input="typed\n", env={"PYTHONPATH": str(site)})
    assert (ran.code, ran.out.splitlines()[0]) == (0, "typed mine 16.0") and "to stderr" in ran.err
    cases = [describe(entry.case) for entry in load("out/shapes.toml", {}).entries]
    assert "conv 2x3x8x8 fp32 out_channels=4 stride=2x2 padding=0x0" in cases and "softmax 2x36 fp32" in cases
    assert len(cases) == len(set(cases)) < 24
    scanned = as_json("scan", "out/shapes.toml", "--device", "cpu", "--reuse-process").json
    assert {case["verdict"] for case in [*scanned["cases"], scanned["together"]]} == {"pass"}


def test_a_model_is_exported_and_recorded_by_jit_as_it_is_untraced():
    app = """\
        import torch
        net, x = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 1), torch.nn.Flatten()), torch.ones(1, 1, 2, 2)
        assert torch.equal(torch.jit.trace(net, x * 5)(x), net(x))
        assert torch.equal(torch.export.export(net, (x * 5,)).module()(x), net(x))
    """
    assert traced(app, "--check", "--timeout", 60).code == 0


def test_a_program_that_fails_before_torch_is_not_blamed_on_the_gpu():
    ran = traced("raise SystemExit('bad arguments')")
    assert (ran.code, ran.json["findings"]) == (125, []) and "bad arguments" in ran.json["reason"]


@pytest.mark.slow
def test_a_childs_crash_in_an_op_is_searched_though_the_program_ends_well():
    app = "import os, torch\nif not os.fork(): torch.ones(20).cumsum(0)\nos.wait()"
    ran = traced(app, "--setup", planted("cumsum", "len(a[0]) > 8", "os.abort()"), "--no-shrink", "--cold")
    assert (ran.code, ran.json["trace"]["verdict"], ran.finding["verdict"]) == (1, "crash", "crash")
    assert "crashed: Aborted" in ran.json["trace"]["caught"][0]["error"]


def test_the_facts_are_those_of_the_programs_own_torch():
    write("other/torch/version.py", "__version__ = '2.4.1+rocm6.1'\nhip = '6.1.4'")
    write("other/torch/__init__.py", "import os\nos.abort()")
    machine = traced("import sys\nsys.path.insert(0, 'other')\nimport torch").json["machine"]
    assert (machine["torch"], machine["rocm"], machine["torch_git"]) == ("2.4.1+rocm6.1", "6.1.4", None)
