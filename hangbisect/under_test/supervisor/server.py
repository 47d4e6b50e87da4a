"""The supervisor's process: it answers requests, and never imports torch, so it outlives any probe."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from dataclasses import replace
from typing import Any, Callable, Mapping, Sequence

from ..common import protocol
from ..common.flag_names import is_among
from ..common.identity import without_identity
from ..common.protocol import Done, Observation, SpareKind
from ..os import disk, hardware, processes, starting, system_log
from ..os.interface import ParentGone
from . import sampling, transfer
from .channel import Channel
from .onlooker import Onlooker
from .pythons import FOR_WORKAROUNDS, Pythons, modules
from .script_watch import ScriptWatch
from .waiting import SparePool, WaitingProcess, write_script


def serve(home: str, mark: str) -> None:
    """Answer requests until the connection closes. `home` is a private folder, which is removed then."""

    def supervise() -> None:
        with contextlib.suppress(ParentGone):
            _Supervisor(home, Channel(mark)).answer_requests()

    starting.contain(supervise, lambda: shutil.rmtree(home, ignore_errors=True))


class _Supervisor:
    def __init__(self, home: str, channel: Channel) -> None:
        self._home, self._channel = home, channel
        os.mkdir(os.path.join(home, "probe"))
        self._script = os.path.join(home, "probe", "repro.py")
        self._log = system_log.follow()
        self._sampler: str | None = None
        self._pythons = Pythons(home, channel)
        self._onlooker = Onlooker(channel)
        self._spares = SparePool(self._start_waiting)
        self._shared: WaitingProcess | None = None

    def answer_requests(self) -> None:
        handlers: dict[type, Callable[[Any], object]] = {
            protocol.Hello: self._hello,
            protocol.StartHost: self._start_host,
            protocol.StartHostForWorkarounds: self._start_host_for_workarounds,
            protocol.RunScript: self._run_script,
            protocol.EndSpares: self._end_spares,
            protocol.RunProgram: self._run_program,
            protocol.Observe: lambda request: self._onlooker.observe(request, self._sampler),
            protocol.PutFile: lambda request: transfer.put_file(self._home, request),
            protocol.ListFolder: transfer.list_folder,
            protocol.GetChunk: transfer.get_chunk,
            protocol.RemoveFolder: transfer.remove_folder,
            protocol.FindProcess: lambda request: protocol.Found(processes.state_of(request.pid)),
            protocol.ReadOldLog: lambda request: system_log.of_boot(request.boot_id, request.since),
        }
        self._channel.answer(Done())
        while True:
            request = self._channel.request()
            if request is None:
                self._channel.wait(60, is_idle=True)
            elif type(request) in handlers:  # a late Interrupt has nothing left to act on
                self._channel.answer(handlers[type(request)](request))

    def _hello(self, request: protocol.Hello) -> protocol.Greeting:
        with contextlib.suppress(OSError):  # another machine need not have our folder
            os.chdir(request.cwd)
        self._sampler = sampling.find_sampler(request.sampler)
        env = {name: value for name, value in os.environ.items() if is_among(name, request.names)}
        return protocol.Greeting(
            hardware.describe(), hardware.boot_id(), env, disk.LASTING_FOLDER, starting.usable_cores()
        )

    def _environment(self, changes: Mapping[str, str | None]) -> dict[str, str]:
        """Return our environment with these variables set or unset, and learn the secrets among them."""
        self._channel.secrets.learn({name: value for name, value in changes.items() if value})
        return {name: value for name, value in {**os.environ, **changes}.items() if value is not None}

    def _start_host(self, request: protocol.StartHost) -> Done:
        self._end_shared_process()
        self._pythons.host.load(self._environment(request.env), modules(request.preload))
        return Done("" if request.limit is None else self._pythons.host.objection(request.limit))

    def _start_host_for_workarounds(self, request: protocol.StartHostForWorkarounds) -> Done:
        if self._spares.room > 0:
            self._pythons.host_for_workarounds.load(self._environment(request.env), FOR_WORKAROUNDS)
        return Done()

    def _completed(
        self, seen: Observation, names: Mapping[int, str], *, reads_the_log: bool, scripts: Sequence[str] = ()
    ) -> Observation:
        """Return the observation with the system's log on these processes added, and our paths removed."""
        stderr, snapshot = seen.stderr, seen.snapshot
        for script in scripts:
            stderr = stderr.replace(script, "repro.py")
            snapshot = snapshot and sampling.with_path_replaced(snapshot, script, "repro.py")
        return replace(
            seen,
            stderr=without_identity(stderr),
            stdout=without_identity(seen.stdout),
            snapshot=snapshot,
            oom_killed=self._log.killed_for_memory(seen.status),
            kernel_log=self._log.since_mark(names) if reads_the_log else None,
        )

    def _run_script(self, request: protocol.RunScript) -> Observation:
        if self._shared and not (request.share and self._shared.is_alive):
            self._end_shared_process()  # its GPU context must not be there beside a fresh one
        spare = self._spares.take(SpareKind(*request.takes)) if request.takes and not self._shared else None
        waiting = self._shared or spare
        is_new = waiting is None
        # If earlier spares are still exiting, this one is waited for, so that an exit that hangs is seen.
        if request.may_linger and (request.share or not spare or self._spares.has_several_lingering):
            request = replace(request, may_linger=False)
        wanted = [(SpareKind(*kind), count) for kind, count in request.spares or ()]
        if request.spares is not None:
            self._spares.end_all_but(wanted)
        if request.share:
            kind = SpareKind.of(request.env, preload=False)._replace(fork=request.fork)
            waiting = self._shared = waiting or self._start_waiting(kind)
        scripts = waiting.scripts if waiting else [self._script]
        for name, digest in request.files.items():
            transfer.place(self._home, digest, os.path.join(os.path.dirname(scripts[0]), name))
        self._log.mark()
        if waiting:
            waiting.run(request)
            child = waiting.child
        else:
            write_script(self._script, f"{request.opening}\n{request.work}")
            child = self._pythons.start_script(self._script, self._environment(request.env), request)
        watch = ScriptWatch(child, self._channel, self._sampler, request)  # its clock runs from here
        self._spares.fill(wanted)
        seen = watch.until_end()
        alone = not spare and self._spares.is_empty
        seen = replace(seen, spare=bool(spare), alone=alone, start_up=watch.start_up if is_new else None)
        if seen.status != 0 or seen.survivor:
            stuck_spare = self._spares.end(lambda other: other.may_have_started_the_device)
            seen = replace(seen, survivor=seen.survivor or stuck_spare)
            self._end_shared_process()
        if spare and request.may_linger and seen.status == 0 and not seen.survivor:
            self._spares.retire(spare)
        elif spare and not request.share:
            spare.close()
        elif not waiting:
            self._pythons.release(child)
        return self._completed(seen, watch.tree.names, reads_the_log=seen.status != 0, scripts=scripts)

    def _start_waiting(self, kind: SpareKind) -> WaitingProcess:
        return WaitingProcess(self._home, self._pythons, kind, self._environment(json.loads(kind.variables)))

    def _end_spares(self, _: protocol.EndSpares) -> protocol.Found:
        return protocol.Found(self._spares.end())

    def _run_program(self, request: protocol.RunProgram) -> Observation:
        from .program_start import run_program  # most supervisors never trace

        self._end_shared_process()
        self._log.mark()
        seen, names = run_program(self._home, self._channel, self._sampler, request, self._environment(request.env))
        return self._completed(seen, names, reads_the_log=True)  # a worker may fail while the program succeeds

    def _end_shared_process(self) -> None:
        shared, self._shared = self._shared, None
        if shared:
            shared.end()
