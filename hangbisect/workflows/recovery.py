"""Waiting for a device to come back. hangbisect never resets one by itself."""

from collections.abc import Callable

import tenacity

from hangbisect.errors import Wedged
from hangbisect.supervisor.processes import run_bounded
from hangbisect.workflows.run import Run

_RECOVER_SECONDS = 300


class Recovery:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._waiting_helps = True

    def until_well(self, ailment: Callable[[], str | None], on_first_sign: Callable[[], None]) -> None:
        """Return once `ailment` finds nothing wrong, or raise Wedged with what it last found."""
        run, settings = self._run, self._run.settings
        signs: list[str] = []

        def examine() -> str | None:
            problem = ailment()
            if problem and not signs:
                signs.append(problem)
                on_first_sign()
                run.observer.note(f"The device is not well: {problem}. Waiting for it.")
            return problem

        problem = self._wait(examine, settings.recover_timeout if self._waiting_helps else 0)
        if problem and settings.recover:
            self._waiting_helps = False  # so the next time goes straight to the command
            run.observer.note("Running the --recover command.")
            seconds = max(_RECOVER_SECONDS, settings.recover_timeout)
            status, output = run_bounded(["sh", "-c", settings.recover], seconds, run.job.cwd, run.interrupt.is_set)
            run.sleep(0)
            if status != 0:
                ending = "did not end" if status is None else f"exited with {status}"
                run.observer.note(f"The --recover command {ending}. {output.strip()[-300:]}")
            problem = self._wait(examine, settings.recover_timeout)
        if problem:
            raise Wedged(problem)

    def _wait(self, examine: Callable[[], str | None], seconds: float) -> str | None:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(bool),
            wait=tenacity.wait_exponential(multiplier=0.5, max=15),
            stop=tenacity.stop_before_delay(seconds),
            sleep=self._run.sleep,
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        return retrying(examine)
