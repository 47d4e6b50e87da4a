"""Filling in the secrets that a supervisor needs. It hides them itself in all that it sends back."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import TypeVar

from hangbisect.model.settings import Job
from hangbisect.under_test.common import protocol
from hangbisect.under_test.common.secrets import Secrets, names_in

_Message = TypeVar("_Message")


class OutgoingSecrets:
    def __init__(self, job: Job, secrets: Secrets) -> None:
        self.secrets = copy.deepcopy(secrets)  # each remote side may have its own value under one name
        # The secrets that probes need. Those of a launcher and of --recover stay on this machine.
        self._for_probes = names_in((job.entries, job.program, job.setup, job.settings.control, job.settings.flags))

    def revealed(self, env: Mapping[str, str]) -> dict[str, str]:
        """Return the variables with their secrets filled in, leaving out those whose value is not known here."""
        values = {name: self.secrets.reveal(value) for name, value in env.items()}
        return {name: value for name, value in values.items() if not names_in(value)}

    def for_a_probe(self, env: Mapping[str, str]) -> dict[str, str]:
        return self.secrets.carriers([*self._for_probes, *names_in(env)]) | self.revealed(env)

    def filled_in(self, request: _Message) -> _Message:
        """Fill in the secrets in a program's command and setup.

        A script fills in its own, so it runs just as the repro does.
        """
        if not isinstance(request, protocol.RunProgram):
            return request
        setup = request.tracer.get("setup")
        tracer = request.tracer and request.tracer | {"setup": setup and self.secrets.reveal(setup)}
        return dataclasses.replace(request, argv=list(map(self.secrets.reveal, request.argv)), tracer=tracer)
