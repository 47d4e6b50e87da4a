"""A SIMULATED supervisor: it starts no process, and answers each script by a rule on its case."""

import json
from dataclasses import replace
from pathlib import Path

import msgspec

from hangbisect import Case, Observer, Settings, make_case
from hangbisect.commands import jobs
from hangbisect.execution.link import LinkLost
from hangbisect.model.settings import Entry, Job
from hangbisect.store.attachments import digest_of
from hangbisect.under_test.common import protocol
from hangbisect.under_test.common.protocol import Observation

PASS = Observation(status=0, phase="exit", seconds=0.01, wall=0.02, imported=True, facts='{"device": "cpu"}')
HANG = replace(PASS, status=None, phase="op", stopped_for="deadline")


def error(message, phase="op"):
    return replace(PASS, status=1, phase=phase, stderr=f"Traceback (most recent call last):\n  File x\n{message}\n")


class MachineDown(Exception):
    pass


class FakeSupervisor:
    """`rule(case)` gives an observation, or True for a hang. `control(case)` does the same for the control."""

    def __init__(self, rule, control=lambda case: False, cores=2, system=None):
        self.rule, self.control = rule, control
        self.boot, self.cores, self.system = 1, cores, system or {}
        self.spares = {}  # how many are alive, by kind
        self.stuck_spare = None
        self.ops_in_the_shared_process = 0
        self.runs = []  # (case, request) of all but the controls
        self.notes = []

    def cases(self, op, *shapes, options=None, **settings):
        entries = tuple(Entry(shape, make_case(op, shape, **options or {})) for shape in shapes)
        settings = Settings(**{"out": "out", "recover_timeout": 0.01, **settings})
        job = Job(kind="case" if len(shapes) == 1 else "scan", name=op, entries=entries, settings=settings)
        return jobs.start(job, Observer(note=self.notes.append), self._open)

    def resume(self, **changes):
        observer = Observer(note=self.notes.append)
        return jobs.resume(Path("out"), observer, retry_last=False, changes=changes, opener=self._open)

    def _open(self, launch, listener):
        return self

    def close(self):
        pass

    def ask(self, request, listener):
        listener(None)
        match request:
            case protocol.Hello():
                return protocol.Greeting(self.system, f"boot {self.boot}", {}, cores=self.cores)
            case protocol.EndSpares():
                self.spares = {}
                return protocol.Found(self.stuck_spare)
            case protocol.RunScript():
                return self._run(request)
            case protocol.ReadOldLog():
                return protocol.KernelLog(None)
        return protocol.Done()

    def _run(self, request):
        case = _started_case(digest_of(f"{request.opening}\n{request.work}".encode()))
        if case.op != "control":
            self.runs.append((case, request))
        spare = request.takes in self.spares
        if request.spares is not None:
            self.spares = dict(request.spares)
        self.ops_in_the_shared_process = self.ops_in_the_shared_process + 1 if request.share else 0
        try:
            seen = self.control(case) if case.op == "control" else self.rule(case)
        except MachineDown:
            self.boot += 1
            raise LinkLost("the connection closed", 255) from None
        seen = seen if isinstance(seen, Observation) else HANG if seen else PASS
        if seen.stopped_for:
            seen = replace(seen, limit=request.limits["work"], seconds=request.limits["work"])
        is_kept = self.ops_in_the_shared_process > 1
        how = {"spare": spare and not is_kept, "alone": not (spare or self.spares)}
        if seen.status != 0:
            self.ops_in_the_shared_process = 0
            self.spares = {kind: count for kind, count in self.spares.items() if not kind.opening}
        return replace(seen, forked=request.fork, shared=request.share, **how)


def _started_case(script):
    """A probe's start is in the journal before the supervisor hears of it."""
    with open("out/journal.jsonl", "rb") as journal:
        journal.seek(max(0, journal.seek(0, 2) - 2**15))
        line = next(line for line in reversed(journal.readlines()) if script.encode() in line)
    return msgspec.convert(json.loads(line)["case"], Case)
