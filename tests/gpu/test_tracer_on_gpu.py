"""The tracer leaves a program on a real GPU as it is. Skipped without one."""

import glob

import pytest
from traced_forks import records, run_in_a_new_python

pytestmark = pytest.mark.skipif(not glob.glob("/dev/nvidia[0-9]*"), reason="needs an NVIDIA GPU")


def test_a_graph_is_captured_just_after_a_collective():
    run_in_a_new_python("""\
        import time, torch, torch.distributed as dist
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
        dist.all_reduce(x)
        with torch.cuda.graph(graph):
            y = x.exp()
            time.sleep(0.3)
        graph.replay()
        assert torch.equal(y, x.exp())
        dist.destroy_process_group()
    """)
    behind = [slot.record.get("behind") for slot in records() if slot.record["op"] == "aten.exp.default"]
    assert behind == [True, None]


def test_a_foreach_op_counts_one_version():
    run_in_a_new_python("""\
        import torch
        weights = [torch.ones(8, device="cuda") for _ in range(2)]
        before = [weight._version for weight in weights]
        torch._foreach_add_(weights, 1.0)
        assert [weight._version - 1 for weight in weights] == before
    """)


def test_a_triton_kernels_grid_function_is_called_once_and_recorded():
    run_in_a_new_python("""\
        import torch, triton, triton.language as tl
        @triton.jit
        def fill(out, BLOCK: tl.constexpr):
            tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 1.0)
        x, calls = torch.zeros(64, device="cuda"), []
        fill[lambda meta: calls.append(1) or (64 // meta["BLOCK"],)](x, BLOCK=16)
        assert calls == [1] and x.sum().item() == 64
    """)
    assert [slot.record["kwargs"]["grid"] for slot in records() if slot.record["op"] == "triton.fill"] == [[4]]
