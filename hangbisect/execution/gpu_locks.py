"""Keeping two probes off one GPU, when several launchers are at work."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from hangbisect.model.flags import SELECTORS

# Outermost first: each of these numbers the GPUs that the ones before it left visible.
PLACING_VARIABLES = ("SLURM_STEP_GPUS", "NVIDIA_VISIBLE_DEVICES", *SELECTORS)


@dataclass(frozen=True)
class Placement:
    """Where an environment runs, as far as can be told without starting its GPU."""

    boot_id: str
    launcher: str | None
    has_gpu: bool
    env: Mapping[str, str]

    def may_share(self, other: "Placement") -> bool:
        if self.boot_id != other.boot_id:
            return False
        for name in PLACING_VARIABLES:
            mine, theirs = self.env.get(name), other.env.get(name)
            if mine != theirs:
                return not _disjoint(mine, theirs)
        pinned = any(name in self.env for name in PLACING_VARIABLES)
        return self.has_gpu or other.has_gpu or pinned or self.launcher == other.launcher


def _disjoint(mine: str | None, theirs: str | None) -> bool:
    if not mine or not theirs:
        return False
    ours, others = set(mine.split(",")), set(theirs.split(","))
    # An index and a UUID may name the same card.
    comparable = all(map(str.isdigit, ours | others)) or all(name.startswith("GPU-") for name in ours | others)
    return comparable and not ours & others


class GpuLocks:
    def __init__(self) -> None:
        self._taken: list[Placement] = []
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def hold(self, placement: Placement) -> Iterator[None]:
        """Wait until no other holder may be using the same GPU, then hold it. Every holder ends in bounded time."""
        with self._changed:
            self._changed.wait_for(lambda: not any(map(placement.may_share, self._taken)))
            self._taken.append(placement)
        try:
            yield
        finally:
            with self._changed:
                self._taken.remove(placement)
                self._changed.notify_all()
