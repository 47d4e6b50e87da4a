"""A search on a pure function: no process runs."""

import math
from dataclasses import dataclass

from hangbisect.model.case import Case, Change
from hangbisect.model.outcome import Outcome
from hangbisect.search.conclusion import Conclusion
from hangbisect.search.search import Search
from hangbisect.search.space import Effort, Space

HANG, PASS, UNSUPPORTED = Outcome("hang"), Outcome("pass"), Outcome("unsupported")
FLAGS = tuple(Change({f"F{n}": "1"}, {}) for n in range(12))


def case(env=None, choices=None, **dims):
    return Case("simulated", dims, choices or {}, env or {})


def of_dims(fault):
    return lambda case: fault(**case.dims)


@dataclass
class Searched:
    search: Search
    log: list
    published: list[Conclusion]

    @property
    def finding(self):
        return self.search.conclusion().finding

    @property
    def dims(self):
        return self.finding.smallest.dims

    @property
    def cures(self):
        return sorted(map(str, self.finding.cures))

    @property
    def notes(self):
        return " ".join(self.finding.notes)

    @property
    def failures(self):
        return sum(outcome.failed for _, outcome in self.log)


def prepared(start, fault, *, cost=75, tries=1, limit=math.inf, confirm=True, reuse=False, **space):
    """`fault` gives a bool or an outcome for a case, and may take the strictness too."""
    log, published = [], []

    def probe(case, strictness):
        answer = fault(case, strictness) if fault.__code__.co_argcount == 2 else fault(case)
        log.append((case, answer if isinstance(answer, Outcome) else HANG if answer else PASS))
        return log[-1][1]

    def hang_cost():
        return 500 if log and log[0][1].fatal else cost

    effort = Effort(hang_cost, limit, tries, confirm, reuse)
    return Searched(Search(start, Space(**space), probe, effort, published.append), log, published)


def search(start, fault, **options):
    searched = prepared(start, fault, **options)
    assert searched.search.reproduce().failed
    searched.search.run()
    return searched
