"""How a convolution's kernel moves along one spatial dim of its input."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Window:
    kernel: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    output_padding: int = 0
    transposed: bool = False

    @property
    def reach(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def result(self, size: int) -> int:
        if self.transposed:
            return (size - 1) * self.stride + self.reach + self.output_padding - 2 * self.padding
        return (size + 2 * self.padding - self.reach) // self.stride + 1

    @property
    def least_size(self) -> int:
        """The smallest input size that gives a non-empty result."""
        if self.transposed:
            return max(1, 1 - (self.result(1) - 1) // self.stride)
        return max(1, self.reach - 2 * self.padding)
