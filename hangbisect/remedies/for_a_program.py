"""The remedies to try on a program itself, in groups: first what its failure suggests, last the drastic."""

from collections.abc import Iterable
from dataclasses import dataclass

from hangbisect.model import flags, switches
from hangbisect.model.call import Call
from hangbisect.model.case import Change, Harm
from hangbisect.model.machine import Machine
from hangbisect.model.settings import Settings
from hangbisect.model.workaround import harm_of
from hangbisect.ops.catalogue import cases_of
from hangbisect.remedies.for_an_op import without_a_replay
from hangbisect.search.cures import one_value_each
from hangbisect.search.trials import Group


@dataclass(frozen=True)
class Symptoms:
    """What is known of a program that has failed."""

    suspect: Call | None
    calls: tuple[Call, ...]  # the distinct ones that it made
    flags: dict[str, str]  # that it ran with, those that it set itself included
    machine: Machine


def groups_for(symptoms: Symptoms, settings: Settings) -> list[Group]:
    """Return the groups in the order to try them. Within each, the least harmful remedy comes first."""
    machine, suspect = symptoms.machine.under(symptoms.flags), symptoms.suspect
    named = [Change({name: value}, {}) for name, value in settings.flags]
    varied = [name for name in symptoms.flags if name not in settings.keep and not flags.is_selector(name)]
    unsets = [Change({name: None}, {}) for name in varied]
    patches = (
        [patch for case in cases_of(suspect)[:1] for patch in without_a_replay(case, machine.backend != "cpu")]
        if suspect
        else []
    )
    gentle = [patch for patch in patches if harm_of(patch) < Harm.SIMPLER_OPS]
    suggested = [*named, *unsets, *_fast_paths([suspect] if suspect else [], machine), *gentle]

    def usable(changes: Iterable[Change]) -> Group:
        new = (change for change in changes if not change.env.items() <= symptoms.flags.items())
        return [change for change in new if change not in named and change.env.keys().isdisjoint(settings.keep)]

    catalogued = usable(flags.remedies(machine))
    experimental = [change for change in catalogued if flags.EXPERIMENTAL & change.env.keys()]
    general = [*_fast_paths(symptoms.calls, machine), *(c for c in catalogued if c not in experimental)]
    # Flags that make streams take turns can deadlock a program, so the next group goes without them.
    other_values = [change for change in reversed([*named, *general]) if not is_risky(change)]
    groups = [
        suggested,
        [change for change in general if change not in suggested],
        [*other_values, *patches],
        [*experimental, *usable(flags.last_resorts(machine))],
    ]
    return [sorted(one_value_each(group), key=harm_of) for group in groups if group]


def is_risky(change: Change) -> bool:
    """Whether this remedy can itself make a program hang."""
    return bool((flags.SERIALISING | flags.EXPERIMENTAL) & change.env.keys())


def _fast_paths(calls: Iterable[Call], machine: Machine) -> Group:
    """Return a remedy for each of torch's fast paths that these calls may take, which switches it off."""
    found: Group = []
    for call in calls:
        changed_by_the_program = [
            Change({}, {}, {name: None}) for name in call.switches if name in switches.BY_NAME
        ]
        for change in (*switches.fast_paths_off(machine.backend, call.op), *changed_by_the_program):
            if change not in found and "threads" not in change.switches:
                found.append(change)
    return found
