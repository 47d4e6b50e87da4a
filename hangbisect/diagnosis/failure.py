"""One failure of a program."""

from dataclasses import dataclass

from hangbisect.model import messages
from hangbisect.model.call import Call
from hangbisect.model.outcome import Verdict


@dataclass(frozen=True)
class Failure:
    """What went wrong. `call` is the op that it happened in, if that is known."""

    verdict: Verdict
    message: str
    call: Call | None

    @property
    def is_programs_mistake(self) -> bool:
        """Whether this is a bug that no remedy cures: a typo, a missing module or file, bad shapes, or 0/0.

        A failed `assert`, a failed test and any other failing exit may come from a wrong result, so they do not
        count.
        """
        if self.verdict == "nan":
            return self.message.endswith(messages.IN_THE_REFERENCE_TOO)
        # torch.compile checks shapes and dtypes as it captures, so tensors that disagree later may be its fault.
        if (self.call and self.call.region) or messages.FROM_THE_COMPILER.search(self.message):
            return False
        return self.verdict == "error" and messages.is_programs_mistake(self.message)
