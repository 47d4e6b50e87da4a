"""NOT torch. It has only what the control calls, and its one kernel is rocBLAS's, so it fails as that does."""

from types import SimpleNamespace

import hip_calls

__version__ = "2.9.0+rocm7.2"
version = SimpleNamespace(hip="7.2.53211", cuda=None)
backends = SimpleNamespace(cuda=None)
cuda = SimpleNamespace(
    get_arch_list=lambda: ["gfx1030", "gfx1100"],
    get_device_properties=lambda device: SimpleNamespace(name="Simulated GPU", total_memory=2**33),
)


class device(str):
    type = "cuda"


class Tensor:
    def copy_(self, other):
        hip_calls.scale()

    def __add__(self, other):
        return SimpleNamespace(sum=lambda: SimpleNamespace(item=lambda: 16))


def empty(size, device=None):
    return Tensor()


ones = empty
