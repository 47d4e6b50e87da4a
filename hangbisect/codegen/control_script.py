"""The control: a fixed, tiny copy and add. It also prints the facts that only torch knows."""

from hangbisect.codegen.opening import Script, preamble, setup_lines
from hangbisect.model.case import Case
from hangbisect.ops.source import phase
from hangbisect.ops.spec import ScriptContext

CONTROL = "control"

_CONTROL = """\
def control():
    import json, os, sys
    known = {{
        "torch": str(torch.__version__),
        "torch_git": getattr(torch.version, "git_version", None),
        "rocm": getattr(torch.version, "hip", None),
        "rocm_release": getattr(torch.version, "rocm", None),
        "cuda": getattr(torch.version, "cuda", None),
        "workarounds": getattr(sys, "hangbisect_workarounds", []),
    }}
    print("[facts]", json.dumps(known), flush=True)
    print("[phase] init", flush=True)
    device = torch.device({device!r} or ("cuda:0" if torch.cuda.is_available() else "cpu"))
    known["device"] = str(device)
    if device.type == "cuda":
        if not (known["rocm"] or known["cuda"]):
            raise RuntimeError("torch " + known["torch"] + " is built without GPU support")
        known["arch_list"] = torch.cuda.get_arch_list()
        print("[facts]", json.dumps(known), flush=True)
        card = torch.cuda.get_device_properties(device)
        name = getattr(card, "gcnArchName", "").partition(":")[0]
        known["arch"] = (name or None) if known["rocm"] else "sm_%d%d" % (card.major, card.minor)
        known.update(gpu=card.name, gpu_memory=card.total_memory)
        if hasattr(torch.backends.cuda, "preferred_blas_library"):
            known["blas"] = torch.backends.cuda.preferred_blas_library().name
    print("[facts]", json.dumps(known), flush=True)
    there = torch.empty(8, device=device)
    print("[phase] op", flush=True)
    there.copy_(torch.ones(8))
    if (there + 1).sum().item() != 16:
        raise AssertionError("wrong values: 1 + 1 is not 2")
{before_exit}    print("[phase] exit", flush=True)
    os._exit(0)  # a hang at exit says nothing of the device's health


control()
"""


def render(case: Case, context: ScriptContext) -> Script:
    """Return the control's script. With no device in the context it takes the GPU, if torch has one."""
    lines = [
        *preamble("The control: a tiny copy and add. Written by hangbisect; it needs only torch.", case, context),
        phase("import"),
        "import torch",
        *setup_lines(context),
        "",
    ]
    before_exit = "    wait_for_the_gpu()\n" if context.is_windows else ""
    return Script("\n".join(lines), _CONTROL.format(device=context.device, before_exit=before_exit))
