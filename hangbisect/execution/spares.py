"""Which spares an environment keeps: processes that are started while other cases run, and serve one case each.

Those for the starting flags have run the opening lines and started the device. Those for other flags have only
imported torch, so they hold nothing of the GPU however long they wait.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hangbisect.codegen.kinds import describe, kind_of
from hangbisect.codegen.opening import Script
from hangbisect.codegen.verification import VERIFY, WORKAROUND
from hangbisect.execution.connection import Connection
from hangbisect.execution.link import LinkLost
from hangbisect.model.case import Case
from hangbisect.model.errors import Wedged
from hangbisect.model.outcome import STARTUP_PHASES, Outcome
from hangbisect.ops import catalogue
from hangbisect.ops.source import phase
from hangbisect.ops.spec import ScriptContext
from hangbisect.under_test.common.protocol import EndSpares, Observation, SpareKind

# A GPU's driver starts one process at a time, so more would gain nothing. On ROCm they use up hardware queues.
_MOST_STARTED = {"cpu": 4, "cuda": 3, "rocm": 2}
_MOST_IMPORTING = 4
_GPU_BYTES_FOR_A_SPARE = 2 * 2**30  # twice what a context takes, since others use the card too
_BYTES_THAT_MAY_LINGER = 2**29
_SECONDS_WORTH_HIDING = 0.15  # a process that starts faster than this needs no spare
_FOR_FLAGS_THAT_RECUR = 2
# Every op's script ends with this sum, and loading its kernels takes a quarter of a pass.
_LOADING_THE_FOLLOW_UP = '(torch.ones(8, device="{device}") + 1).sum().item()'

Flags = Mapping[str, str]


@dataclass(frozen=True)
class SparePlan:
    """The spares to keep while one case runs, and the kind of spare that it may run in."""

    wanted: tuple[tuple[SpareKind, int], ...] = ()
    takes: SpareKind | None = None
    may_linger: bool = False  # the next case may begin while the system still releases this one's GPU


class Spares:
    def __init__(
        self, connection: Connection, first: Case, script: Script, context: ScriptContext, *, are_allowed: bool
    ) -> None:
        """`first` has the starting flags, and `script` is its script."""
        self._connection, self._run = connection, connection.run
        self._first, self._opening, self._context = first, _without_title(script.opening), context
        self._are_allowed = are_allowed
        self._may_be_alive = False
        self._imports_torch = False
        self._least_start_up: dict[bool, float] = {}  # in seconds, of a fork and of a new Python
        self._coming: list[Flags] = []
        self._recurring: Flags | None = None
        self._flags_seen: list[Flags] = []
        self._failed_with_spares: set[bytes] = set()

    def expect(self, cases: Sequence[Case]) -> None:
        """Take note of the cases that are likely to run next."""
        self._coming = [case.env for case in cases if case.env != self._first.env]

    def expect_several_like(self, case: Case) -> None:
        """Take note that several cases with these flags will run, though not next."""
        if case.env != self._first.env:
            self._recurring = case.env

    def may_run_beside(self, case: Case) -> bool:
        """Return whether spares may be alive while the case runs. They would disturb one whose time is a result."""
        is_timed = case.params.get(VERIFY) or case.params.get("warmup")
        return self._run.settings.spares and not is_timed and self._run.settings.slow_after is None

    def plan(self, case: Case, script: Script, *, can_fork: bool, alone: bool) -> SparePlan:
        """Return the plan for this run of a case. If it is to run alone, every spare is ended first."""
        most = self._most(case) if self._are_allowed and self.may_run_beside(case) and not alone else 0
        if not most:
            self.end()
            return SparePlan()
        has_other_flags = case.env != self._first.env
        if has_other_flags:
            self._note_other_flags(case.env)
        wanted: dict[SpareKind, int] = {}
        if self._is_slow_to_start(forked=can_fork):
            wanted[self._started_kind(can_fork)] = most if can_fork else min(most, self._connection.cores)
        if self._is_slow_to_start(forked=False):
            recurring = [self._recurring] * _FOR_FLAGS_THAT_RECUR if self._recurring is not None else []
            again = [case.env] if has_other_flags else []  # flags that pass are often run once more
            # An import takes a core for itself, and some of these will never be used.
            for flags in [*self._coming, *recurring, *again][: min(_MOST_IMPORTING, self._connection.cores - 1)]:
                kind = self._imported_kind(flags)
                wanted[kind] = wanted.get(kind, 0) + 1
        self._may_be_alive |= bool(wanted)
        takes = None
        if has_other_flags:
            takes = self._imported_kind(case.env)
        elif _without_title(script.opening) == self._opening and not (can_fork and WORKAROUND in case.files):
            takes = self._started_kind(can_fork)
        return (
            SparePlan(tuple(wanted.items()), takes, self._may_linger(case)) if self._may_be_alive else SparePlan()
        )

    def end(self) -> None:
        """End every spare. Raise `Wedged` if one cannot be killed, or the next case would be blamed for it."""
        if self._recurring in self._flags_seen:
            self._recurring = None  # a run without spares comes only after the flags have been tried
        may_be_alive, self._may_be_alive = self._may_be_alive, False
        if may_be_alive and self._connection.link:
            with contextlib.suppress(LinkLost):  # they end with their supervisor
                if stuck := self._connection.ask(EndSpares()).process:
                    raise Wedged(f"spare process {stuck.pid} outlives SIGKILL")

    def measure(self, seen: Observation) -> None:
        """Learn from a run how long a process takes to start."""
        self._imports_torch |= seen.imported
        if seen.start_up is not None and seen.phase not in STARTUP_PHASES:
            known = self._least_start_up.get(seen.forked, seen.start_up)
            self._least_start_up[seen.forked] = min(known, seen.start_up)

    def learn(self, case: Case, outcome: Outcome) -> None:
        """Give up spares if this outcome suggests that they do harm."""
        if outcome.wedged or outcome.fatal:
            self._are_allowed = False  # one more failure may cost a reboot, so none may be caused by spares
        elif not outcome.passed and not outcome.alone and not outcome.shared:
            self._failed_with_spares.add(case.key)
        elif not outcome.passed and outcome.alone:
            self._failed_with_spares.discard(case.key)
        elif outcome.passed and outcome.alone and case.key in self._failed_with_spares:
            self._are_allowed = False
            note = f"{describe(case)} failed beside spare processes, and passed alone. Going on without spares."
            self._run.note_once(note, topic="spares")

    def _note_other_flags(self, flags: Flags) -> None:
        if flags in self._coming:
            del self._coming[: self._coming.index(flags) + 1]
        if flags in self._flags_seen:
            self._recurring = flags
        else:
            self._flags_seen.append(flags)

    def _is_slow_to_start(self, *, forked: bool) -> bool:
        return self._least_start_up.get(forked, 0) > _SECONDS_WORTH_HIDING

    def _may_linger(self, case: Case) -> bool:
        """Return whether the next case may begin while this one's process is still exiting.

        It may not if this one holds memory that the next may need, nor on ROCm, where an exit disturbs every queue.
        """
        is_small = max(catalogue.memory(case)) < _BYTES_THAT_MAY_LINGER
        return is_small and kind_of(case).uses_device and self._connection.machine.backend != "rocm"

    def _most(self, case: Case) -> int:
        """Return how many spares that have started the device may be alive beside this case.

        The supervisor checks the host's memory.
        """
        machine = self._connection.machine
        most = _MOST_STARTED[machine.backend]
        if machine.gpu_memory and machine.backend != "cpu":
            most = min(most, (machine.gpu_memory - catalogue.memory(case)[0]) // _GPU_BYTES_FOR_A_SPARE - 1)
        return max(0, most)

    def _started_kind(self, fork: bool) -> SpareKind:
        lines = [self._opening]
        # The user's own code may set flags before it starts the device.
        if kind_of(self._first).uses_device and self._context.sync:
            lines += [phase("init"), f'torch.cuda.set_device("{self._context.device}")', *self._context.sync]
            if self._context.backend == "cuda":  # on ROCm no kernel of ours may run beside a case
                lines += [_LOADING_THE_FOLLOW_UP.format(device=self._context.device), "torch.cuda.empty_cache()"]
        return self._imported_kind(self._first.env)._replace(fork=fork, opening="\n".join(lines))

    def _imported_kind(self, flags: Flags) -> SpareKind:
        # With --cold, the user's code imports torch in its own time.
        preload = self._imports_torch and (kind_of(self._first).uses_device or not self._run.settings.cold)
        return SpareKind.of(self._connection.variables_for(flags), preload=preload)


def may_be_the_spares_doing(outcome: Outcome) -> bool:
    """Return whether the probe may have lacked what spares hold: memory, the device, or a setup's lock."""
    return not outcome.alone and (outcome.verdict == "oom" or outcome.phase in STARTUP_PHASES)


def _without_title(opening: str) -> str:
    return "\n" + opening.partition("\n")[2]
