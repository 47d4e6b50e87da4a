"""A workaround stays in force: against a program that sets things again, and installed in an environment."""

import os
import subprocess
import sys
import venv
from pathlib import Path
from textwrap import dedent

from harness import write
from workaround_cases import ATTENTION, CPU, FLASH, file_for, methods_for, planted

from hangbisect.codegen.workaround_file import workaround_text
from hangbisect.model import switches
from hangbisect.model.case import Change
from hangbisect.model.workaround import Workaround

FLAGS = workaround_text([Workaround("a hang", Change({"KEPT": "1", "GONE": None}, {}))], CPU)


def run(python, *args, **env):
    return subprocess.run(
        [python, *map(str, args)], capture_output=True, text=True, timeout=60, env=os.environ | env
    )


def test_flags_stay_whichever_way_the_program_sets_them():
    write("workaround.py", FLAGS)
    app = """
        import os, subprocess
        from unittest import mock
        for name in ("KEPT", "GONE", "OTHER"):
            os.environ.pop(name, None), os.unsetenv(name)
            os.environ.setdefault(name, "2"), os.environ.update({name: "3"}), os.putenv(name, "4")
            os.environb[name.encode()] = b"5"
            assert os.environ[name]
        with mock.patch.dict(os.environ, {"GONE": "6"}, clear=True):
            assert dict(os.environ) == {"KEPT": "1"}
        print(*map(os.getenv, ("KEPT", "GONE", "OTHER")), flush=True)
        subprocess.run("echo $KEPT ${GONE-None} $OTHER", shell=True)
    """
    ran = run(sys.executable, "workaround.py", "--", sys.executable, write("app.py", app), GONE="0")
    assert ran.stdout == "1 None 5\n" * 2, ran.stderr


def test_each_switch_stays_and_the_others_can_still_be_set(forked):
    flipped = {"threads": (1, 2), "matmul_precision": ("highest", "high")}
    flipped |= dict.fromkeys(("matmul.fp32_precision", "conv.fp32_precision"), ("ieee", "tf32"))
    for switch in switches.CATALOGUE:
        if switch.read.startswith("torch.") and (switch.name in flipped or isinstance(switch.default, bool)):
            ours, theirs = flipped.get(switch.name, (not switch.default, switch.default))
            other = "cudnn.benchmark" if switch.name != "cudnn.benchmark" else "cudnn.deterministic"
            lines = ["import torch, workaround", *switches.statements({switch.name: theirs, other: True})]
            lines.append(f"assert {switch.read} == {ours!r} and torch.backends.{other}")
            assert forked("\n".join(lines), file_for([Change({}, {}, {switch.name: ours})], CPU))[1] == "", (
                switch.name
            )


def test_a_backend_that_is_held_off_stays_off_and_the_call_still_has_one(forked):
    app = """
        import workaround
        from torch.nn.attention import SDPBackend as B, sdpa_kernel
        cuda, q = torch.backends.cuda, torch.ones(1, 1, 4, 8)
        attend = lambda q: torch.nn.functional.scaled_dot_product_attention(q, q, q)
        for backends in ([B.FLASH_ATTENTION], [B.FLASH_ATTENTION, B.EFFICIENT_ATTENTION], [B.MATH]):
            with sdpa_kernel(backends):
                assert attend(q).sum() == 32 and not cuda.flash_sdp_enabled()
                assert cuda.mem_efficient_sdp_enabled() == (B.MATH not in backends) or HOLDS_EFFICIENT
        assert cuda.math_sdp_enabled() and cuda.mem_efficient_sdp_enabled() and not cuda.flash_sdp_enabled()
        compiled = torch.compile(lambda q: sdpa_kernel(B.FLASH_ATTENTION)(attend)(q), backend="aot_eager")
        assert compiled(q).sum() == 32
    """
    for change in (Change({}, {}, {"flash_sdp": False}), methods_for(ATTENTION).with_backend("efficient")):
        setup = planted(**{FLASH: "True"}) + f"HOLDS_EFFICIENT = {bool(change.patches)}"
        assert forked(setup + dedent(app), file_for([change], CPU))[1] == ""


def test_an_installed_workaround_needs_neither_pythonpath_nor_its_file_and_removes_itself():
    venv.create("my env")
    python, show = "my env/bin/python", "import os, sys; print(os.getenv('KEPT'), 'torch' in sys.modules)"
    write("fake/torch.py", "import os; print(os.getenv('KEPT'))")
    before = set(Path("my env").rglob("*.*"))
    assert "Installed" in run(python, write("workaround.py", FLAGS), "--install").stdout
    os.remove("workaround.py")
    without_torch = run(python, "-c", show)
    assert (without_torch.stdout, without_torch.stderr) == ("None False\n", "")
    with_torch = run(python, "-I", "-c", "import sys; sys.path.append('fake'); import torch")
    assert with_torch.stdout == "1\n" and "active: a hang" in with_torch.stderr
    (copy,) = Path("my env/lib").rglob("hangbisect_workaround_*.py")
    assert "Removed" in run(python, copy, "--uninstall").stdout
    assert run(python, "-c", show).stdout == "None False\n" and set(Path("my env").rglob("*.*")) == before
    assert "not installed" in run(python, write("workaround.py", FLAGS), "--uninstall").stdout
