"""Where the ranks of a distributed program are, told from their stacks alone."""

import itertools
import re
from collections.abc import Sequence

from hangbisect.diagnosis import frames, waits
from hangbisect.under_test.common.protocol import ProcessStacks

_MOST_GROUPS = 3
_MOST_NAMED = 4
_THREAD_OF_A_RANK = re.compile(r"pt_gloo|pt_nccl|gloo_tcp_loop")

Stack = tuple[str, ...]  # outermost first


def same_place(processes: Sequence[ProcessStacks]) -> tuple[str, str | None] | None:
    """Return a sentence and the line, if there are several ranks and all wait in the same call."""
    groups = _by_stack(processes)
    ranks = [process for group in groups.values() for process in group]
    if len(groups) != 1 or len(ranks) < 2:
        return None
    activities = [waits.doing(rank.threads[0], is_main=True) for rank in ranks]
    activity = max(activities, key=lambda one: one.interest)
    where = f"{frames.at(activity.line)}{activity.stage}"
    if not all(one.verb.startswith("waits") for one in activities) and len({one.verb for one in activities}) == 1:
        return f"each of the {len(ranks)} ranks {activity.verb}{where}", activity.line
    who = "both ranks" if len(ranks) == 2 else f"all {len(ranks)} ranks"
    reasons = dict.fromkeys(one.verb.removeprefix("waits ") for one in activities if one.verb.startswith("waits "))
    return f"{who} wait{where}" + "".join(f", {reason}" for reason in reasons), activity.line


def difference(processes: Sequence[ProcessStacks]) -> tuple[str, str | None] | None:
    """Return a sentence on the frames in which the ranks differ, and the line of the smallest group of them."""
    groups = _by_stack(processes)
    if len(groups) < 2:
        return None
    levels = zip(*groups, strict=False)
    shared = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
    by_size = _odd_ones_first(groups)
    # The largest group is where the others should have been.
    shown = [*by_size[:-1][: _MOST_GROUPS - 1], by_size[-1]]
    parts = [f"{_names(ranks)} {_path(stack[shared:] or stack[-1:])}" for stack, ranks in shown]
    if len(by_size) > len(shown):
        parts.append(f"others are in {len(by_size) - len(shown)} more places")
    line = waits.doing(by_size[0][1][0].threads[0], is_main=True).line
    return f"the ranks' stacks differ: {'; '.join(parts)}", line


def places(processes: Sequence[ProcessStacks]) -> list[list[ProcessStacks]]:
    """Group the ranks by where they are in the program, the smallest group first."""
    return [ranks for _, ranks in _odd_ones_first(_by_stack(processes))]


def _odd_ones_first(groups: dict[Stack, list[ProcessStacks]]) -> list[tuple[Stack, list[ProcessStacks]]]:
    """Sort groups of ranks by size. On a tie, the one in a collective comes last, since it waits for the other."""

    def is_in_a_collective(rank: ProcessStacks) -> bool:
        return any("torch/distributed/" in frame for frame in rank.threads[0].python[:3])

    return sorted(groups.items(), key=lambda group: (len(group[1]), is_in_a_collective(group[1][0])))


def is_a_rank(process: ProcessStacks) -> bool:
    """Return whether the process is a rank.

    Seen from outside, one that `mp.spawn` started has no rank number, but has gloo's or NCCL's threads.
    """
    has_their_threads = any(_THREAD_OF_A_RANK.match(thread.name) for thread in process.threads)
    return process.rank is not None or (process.host is not None and has_their_threads)


def name_of(rank: ProcessStacks) -> str:
    name = f"process {rank.pid}" if rank.rank is None else f"rank {rank.rank}"
    return f"{name} on {rank.host}" if rank.host else name


def ranges(numbers: Sequence[int]) -> str:
    """Return ascending numbers as in "0-2, 4, 6-7", cut short if there are many such parts."""
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join([*parts[:_MOST_NAMED], "…"] if len(parts) > _MOST_NAMED else parts)


def share_the_users_line(processes: Sequence[ProcessStacks]) -> bool:
    """Return whether two ranks differ only inside a library, so that the user's own line does not tell how."""
    lines = [next(filter(frames.is_users, reversed(stack)), None) for stack in _by_stack(processes)]
    return len(set(lines)) < len(lines)


def _by_stack(processes: Sequence[ProcessStacks]) -> dict[Stack, list[ProcessStacks]]:
    """Group the ranks by their main thread's stack, ignoring frames in torch and the standard library."""
    groups: dict[Stack, list[ProcessStacks]] = {}
    for process in processes:
        stack = frames.of_its_own(process.threads[0].python)
        if is_a_rank(process) and stack:
            groups.setdefault(tuple(f for f in reversed(stack) if not frames.is_plumbing(f)), []).append(process)
    return groups


def _path(stack: Stack) -> str:
    """Describe a stack by its outermost frame, where the ranks diverge, and its innermost, where it is now."""
    if not stack:
        return "inside torch"
    outermost, innermost = frames.short(stack[0]), frames.short(stack[-1])
    return f"at {innermost}" if len(stack) == 1 else f"at {innermost}, called from {outermost}"


def _names(ranks: Sequence[ProcessStacks]) -> str:
    if len(ranks) == 1:
        return f"{name_of(ranks[0])} is"
    numbers, hosts = sorted(rank.rank for rank in ranks if rank.rank is not None), {rank.host for rank in ranks}
    who = f"ranks {', '.join(map(str, numbers))}" if 0 < len(numbers) <= _MOST_NAMED else f"{len(ranks)} ranks"
    return f"{who} on {ranks[0].host} are" if len(hosts) == 1 and ranks[0].host else f"{who} are"
