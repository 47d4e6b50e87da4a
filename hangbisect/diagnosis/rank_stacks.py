"""Where the ranks of a distributed program are, told from their stacks alone."""

import itertools
from collections.abc import Sequence

from hangbisect.diagnosis import frames, waits
from hangbisect.under_test.common.protocol import ProcessStacks

_MOST_GROUPS = 3
_MOST_NAMED = 4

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
    by_size = sorted(groups.items(), key=lambda group: len(group[1]))
    # The largest group is where the others should have been.
    shown = [*by_size[:-1][: _MOST_GROUPS - 1], by_size[-1]]
    places = [f"{_names(ranks)} {_path(stack[shared:] or stack[-1:])}" for stack, ranks in shown]
    if len(by_size) > len(shown):
        places.append(f"others are in {len(by_size) - len(shown)} more places")
    line = waits.doing(by_size[0][1][0].threads[0], is_main=True).line
    return f"the ranks' stacks differ: {'; '.join(places)}", line


def share_the_users_line(processes: Sequence[ProcessStacks]) -> bool:
    """Return whether two ranks differ only inside a library, so that the user's own line does not tell how."""
    lines = [next(filter(frames.is_users, reversed(stack)), None) for stack in _by_stack(processes)]
    return len(set(lines)) < len(lines)


def _by_stack(processes: Sequence[ProcessStacks]) -> dict[Stack, list[ProcessStacks]]:
    """Group the ranks by their main thread's stack, as far in as its last frame outside torch and Python."""
    groups: dict[Stack, list[ProcessStacks]] = {}
    for process in processes:
        stack = frames.of_its_own(process.threads[0].python)
        if process.rank is not None and stack:
            groups.setdefault(tuple(f for f in reversed(stack) if not frames.is_plumbing(f)), []).append(process)
    return groups


def _path(stack: Stack) -> str:
    """Describe the frames by the outermost, where the ranks part, and the innermost, where this one is now."""
    if not stack:
        return "inside torch"
    outermost, innermost = frames.short(stack[0]), frames.short(stack[-1])
    return f"at {innermost}" if len(stack) == 1 else f"at {innermost}, called from {outermost}"


def _names(ranks: Sequence[ProcessStacks]) -> str:
    numbers = sorted(process.rank or 0 for process in ranks)
    if len(numbers) == 1:
        return f"rank {numbers[0]} is"
    if len(numbers) > _MOST_NAMED:
        return f"{len(numbers)} ranks are"
    return f"ranks {', '.join(map(str, numbers))} are"
