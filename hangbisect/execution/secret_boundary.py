"""Where secrets cross to a supervisor: filled in on the way there, and hidden in all that comes back."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from hangbisect.model.settings import Job
from hangbisect.under_test.common import protocol
from hangbisect.under_test.common.secrets import Secrets, names_in

_Message = TypeVar("_Message")
# A program's output goes to the user's terminal, and the tracer has hidden what is in its own files.
_AS_THEY_ARE = (protocol.Greeting, protocol.Output, protocol.Chunk)


class Crossing:
    def __init__(self, job: Job, secrets: Secrets) -> None:
        self.secrets = copy.deepcopy(secrets)  # each remote side may have its own value under one name
        # Those of a launcher and of --recover stay on this machine.
        self._for_probes = names_in((job.entries, job.program, job.setup, job.settings.control, job.settings.flags))

    def revealed(self, env: Mapping[str, str]) -> dict[str, str]:
        """A variable whose value is not known here is left out."""
        values = {name: self.secrets.reveal(value) for name, value in env.items()}
        return {name: value for name, value in values.items() if not names_in(value)}

    def for_a_probe(self, env: Mapping[str, str]) -> dict[str, str]:
        return self.secrets.carriers([*self._for_probes, *names_in(env)]) | self.revealed(env)

    def going(self, request: _Message) -> _Message:
        """A script fills in its own placeholders, so that the text which runs is the text of the repro."""
        if not isinstance(request, protocol.RunProgram):
            return request
        setup = request.tracer.get("setup")
        tracer = request.tracer and request.tracer | {"setup": setup and self.secrets.reveal(setup)}
        return dataclasses.replace(request, argv=list(map(self.secrets.reveal, request.argv)), tracer=tracer)

    def coming(self, message: Any) -> Any:
        if not message or isinstance(message, int | float):
            return message
        if isinstance(message, str):
            return self.secrets.hide(message)
        if isinstance(message, tuple):
            return tuple(map(self.coming, message))
        if not dataclasses.is_dataclass(message) or isinstance(message, (type, *_AS_THEY_ARE)):
            return message
        return dataclasses.replace(message, **{name: self.coming(value) for name, value in vars(message).items()})
