"""The remedies to try on a program itself, in groups: first what its failure suggests, last the drastic ones."""

from collections.abc import Iterable
from dataclasses import dataclass

from hangbisect.model import flags
from hangbisect.model.call import Call
from hangbisect.model.case import Change, Harm
from hangbisect.model.machine import Machine
from hangbisect.model.settings import Settings
from hangbisect.model.workaround import harm_of
from hangbisect.ops.catalogue import cases_of
from hangbisect.remedies import fast_paths
from hangbisect.remedies.for_an_op import without_a_replay
from hangbisect.remedies.for_compiled_code import is_compiled_work, remedies_for_compiled_code
from hangbisect.search.cures import one_value_each
from hangbisect.search.trials import Group


@dataclass(frozen=True)
class Symptoms:
    """What is known of a program that has failed."""

    suspect: Call | None
    calls: tuple[Call, ...]  # the distinct calls that it made
    flags: dict[str, str]  # the flags that it ran with, including those that it set itself
    machine: Machine
    hangs: bool = False  # if so, each group that does not help costs a hang


def groups_for(symptoms: Symptoms, settings: Settings) -> list[Group]:
    """Return the groups in the order to try them. Within each, the least harmful remedy comes first."""
    machine, suspect = symptoms.machine.under(symptoms.flags), symptoms.suspect
    named = [Change({name: value}, {}) for name, value in settings.flags]
    varied = [name for name in flags.worth_unsetting(symptoms.flags, machine) if name not in settings.keep]
    unsets = [Change({name: None}, {}) for name in varied]
    patches = (
        [patch for case in cases_of(suspect)[:1] for patch in without_a_replay(case, machine.backend != "cpu")]
        if suspect
        else []
    )
    gentle = [patch for patch in patches if harm_of(patch) < Harm.SIMPLER_OPS]
    every_path = fast_paths.turned_off(symptoms.calls, machine.backend)

    def usable(changes: Iterable[Change]) -> Group:
        new = (change for change in changes if not change.env.items() <= symptoms.flags.items())
        effective = (change for change in new if not any(flags.does_nothing(name, machine) for name in change.env))
        return [
            change for change in effective if change not in named and change.env.keys().isdisjoint(settings.keep)
        ]

    compiled = remedies_for_compiled_code(suspect, symptoms.calls)
    if suspect and not is_compiled_work(suspect):
        first = fast_paths.avoiding(suspect, machine.backend)
    else:
        first = [*named, *compiled] if compiled else []
    if suspect:
        own_flags = usable(flags.remedies_just_for(machine.backend, suspect.op))
        likely = [*own_flags, *fast_paths.turned_off([suspect], machine.backend), *gentle]
    else:
        # A wrong number is seldom the runtime's fault, and a small group is narrowed in fewer runs.
        likely = [] if symptoms.hangs else every_path
    suggested = [*named, *unsets, *likely]
    catalogued = usable(flags.remedies(machine))
    experimental = [change for change in catalogued if flags.EXPERIMENTAL & change.env.keys()]
    general = [*every_path, *compiled, *(c for c in catalogued if c not in experimental)]
    # Flags that serialise streams can deadlock a program, so the next group goes without them.
    other_values = [change for change in reversed([*named, *general]) if not is_risky(change)]
    groups = [
        first,
        suggested,
        [change for change in general if change not in (*first, *suggested)],
        [*other_values, *patches],
        [*experimental, *usable(flags.last_resorts(machine))],
    ]
    return [sorted(one_value_each(group), key=harm_of) for group in groups if group]


def is_risky(change: Change) -> bool:
    """Whether this remedy can itself make a program hang."""
    return bool((flags.SERIALISING | flags.EXPERIMENTAL) & change.env.keys())
