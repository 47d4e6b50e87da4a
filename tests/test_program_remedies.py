"""Which remedies a program is given and in what order, and the ones that hold its optimizers off."""

from types import SimpleNamespace

from harness import NO_CPU_FLAGS, as_json, write
from workaround_cases import CPU, file_for

from hangbisect.diagnosis.repeated_call import size_made_again
from hangbisect.model import flags, switches
from hangbisect.model.call import Call
from hangbisect.model.case import merged
from hangbisect.model.machine import Machine
from hangbisect.model.settings import Settings
from hangbisect.model.workaround import Workaround
from hangbisect.remedies import fast_paths
from hangbisect.remedies.for_a_program import Symptoms, groups_for

CUDA, ROCM = Machine(device="cuda:0", cuda="13.0"), Machine(device="cuda:0", rocm="7.1")


def call(op, dtype="bfloat16", **changed):
    return Call(op, args=[{"shape": [4, 4], "dtype": dtype, "device": "cuda:0"}], switches=changed)


def groups(machine, suspect, *calls, hangs=False):
    return [merged(group) for group in groups_for(Symptoms(suspect, calls, {}, machine, hangs), Settings())]


def test_the_backend_whose_op_failed_is_first_turned_off_alone():
    first = groups(CUDA, Call("aten._scaled_dot_product_cudnn_attention_backward.default"))[0]
    described = "with another attention backend in place of cuDNN's (cudnn_sdp=False)"
    assert Workaround("", first).description == described
    flash = Call("aten._scaled_dot_product_flash_attention.default")
    assert groups(CUDA, flash)[0].switches == {"flash_sdp": False}
    assert groups(ROCM, flash)[0].switches == {"flash_sdp": False, "mem_efficient_sdp": False}
    assert groups(ROCM, Call("aten.miopen_rnn.default"))[0].switches == {"cudnn.enabled": False}


def test_with_no_suspect_only_the_fast_paths_in_use_come_first_unless_a_miss_costs_a_hang():
    calls = call("aten.mm.default"), call("aten.bmm.default", "float32", **{"matmul.fp32_precision": "tf32"})
    first = groups(ROCM, None, *calls)[0]
    assert not first.env and first.switches == {
        "cuda.matmul.allow_bf16_reduced_precision_reduction": False,
        "blas": "cublas",
        "matmul.fp32_precision": "ieee",
    }
    after_a_hang = groups(ROCM, None, *calls, hangs=True)[0]
    assert "HSA_ENABLE_SDMA" in after_a_hang.env and "blas" in after_a_hang.switches


def test_a_collective_gets_its_own_flags_first_in_every_spelling():
    first = groups(ROCM, Call("c10d.allreduce_.default"))[0].env
    assert first["NCCL_PROTO"] == "Simple" and sum("FENCE_OFF" in name for name in first) == 3
    assert all(name.startswith(("NCCL", "RCCL")) for name in first)


def test_miopen_is_never_left_without_a_solver():
    together = merged(flags.remedies(ROCM, "conv")).env
    assert "MIOPEN_DEBUG_CONV_WINOGRAD" in together and "MIOPEN_DEBUG_CONV_DIRECT" not in together
    assert {"MIOPEN_DEBUG_CONV_DIRECT": "0"} in [change.env for change in flags.last_resorts(ROCM, "conv")]


def test_torch_has_every_setter_that_is_held(forked):
    setters = {setter.split()[0] for switch in switches.CATALOGUE for setter in switch.setters}
    app = f"import torch\nassert not {setters} - set(dir(torch._C) + dir(torch.backends.mha))"
    assert forked(app)[1] == ""


def test_optimizers_that_are_held_off_take_the_plain_steps_under_a_scaler(forked):
    app = """
        import functools, torch
        from torch.utils._python_dispatch import TorchDispatchMode

        class Watching(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                assert not func.__name__.startswith(("_fused", "_foreach")), func
                return func(*args, **kwargs or {})

        def trained(kind, **options):
            weight = torch.linspace(1, 2, 5).requires_grad_()
            optimizer, scaler = kind([weight], lr=0.1, **options), torch.amp.GradScaler("cpu")
            for factor in (float("inf"), 1, 2, float("inf"), 3):
                optimizer.zero_grad()
                scaler.scale((weight * weight).sum() * factor).backward()
                scaler.step(optimizer)
                scaler.update()
            return weight.tolist(), scaler.get_scale()

        kinds = functools.partial(torch.optim.SGD, momentum=0.9), torch.optim.AdamW, torch.optim.Adagrad
        plain = [trained(kind) for kind in kinds]
        import workaround
        with Watching():
            assert [trained(kind, fused=True) for kind in kinds] == plain
            assert [trained(kind, foreach=True) for kind in kinds] == plain
            trained(torch.optim.RMSprop, foreach=True)
    """
    changes = fast_paths.turned_off([Call("aten._fused_adam_.default"), Call("aten._foreach_add_.List")], "cpu")
    assert len(changes) == 2 and forked(app, file_for(changes, CPU))[1] == ""


def test_a_variable_of_a_recorded_family_is_tried_unset():
    app = write("app.py", "import os\nif 'MIOPEN_DEBUG_AMD_WINOGRAD_3X3' in os.environ: os.abort()")
    env = {"MIOPEN_DEBUG_AMD_WINOGRAD_3X3": "1"}
    fix = as_json("fix", "--device=cpu", "--max-runs=2", *NO_CPU_FLAGS, "--", "python", app, env=env).json["fix"]
    assert fix["changes"] == ["a crash in the program, now with MIOPEN_DEBUG_AMD_WINOGRAD_3X3 unset"]


def test_attention_is_made_again_by_a_backend_that_does_not_expand_its_mask():
    def attention(backend, heads, rows=64):
        mask = {"shape": [1, heads, rows, rows], "stride": [0, 0, rows, 1], "dtype": "bfloat16"}
        return Call(f"aten._scaled_dot_product_{backend}_attention.default", args=[mask], lines=("app.py:1",))

    def share(rows):
        later = SimpleNamespace(events=lambda _: [SimpleNamespace(call=attention("cudnn", 1, rows))])
        return size_made_again(attention("efficient", 2), later, as_other_ops=True)

    assert (share(64), share(32)) == (1, 0.25)
