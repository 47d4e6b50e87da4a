"""Matching a machine and a failure against known_issues.toml, whose opening comment describes its entries."""

import fnmatch
import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from hangbisect.model.errors import UsageError
from hangbisect.model.machine import Machine
from hangbisect.under_test.common.gpu_state import GpuState

FailureKind = Literal["hang", "error", "wrong"]

_FILE = Path(__file__).with_suffix(".toml")
_FULLY_BUSY = 99
_FAILURES = {"hang": "a hang", "error": "an error", "wrong": "a wrong value"}
_Sentence = Annotated[str, msgspec.Meta(min_length=1)]
_Version = Annotated[str, msgspec.Meta(pattern=r"^\d+(\.\d+)*$")]


class KnownIssue(msgspec.Struct, frozen=True):
    """A known issue that matches the machine and the failure.

    It is only likely, since distributions backport fixes.
    """

    title: str
    because: str
    advice: str
    url: str

    @property
    def line(self) -> str:
        return f"{self.title}: {self.advice} (because {self.because}; {self.url})"


class _Range(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    at_least: _Version = "0"
    below: _Version | None = None

    def __contains__(self, version: str | None) -> bool:
        numbers = _numbers(version or "")
        return bool(numbers) and _numbers(self.at_least) <= numbers and not self._is_past(numbers)

    def _is_past(self, numbers: tuple[int, ...]) -> bool:
        return self.below is not None and numbers >= _numbers(self.below)


class Signature(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One entry of known_issues.toml: an issue, and the conditions under which it matches."""

    title: _Sentence
    advice: _Sentence
    url: Annotated[str, msgspec.Meta(pattern=r"^https://\S+$")]
    targets: tuple[str, ...] = ()
    least_cards: int = 0
    mes_firmware: int | None = None
    kernel: _Range | None = None
    rocm: _Range | None = None
    failure: FailureKind | None = None
    gpu: Literal["busy while stuck", "busy while idle"] | None = None
    text: tuple[str, ...] = ()
    unless_text: tuple[str, ...] = ()
    unless_set: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not (self.targets or self.text):
            raise ValueError("it needs `targets` or `text`, or it would match any machine")
        for pattern in (*self.text, *self.unless_text):
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"{pattern!r} is not a regular expression: {error.msg}") from None


class _Signatures(msgspec.Struct, forbid_unknown_fields=True):
    issue: tuple[Signature, ...]


@functools.cache
def load(path: Path = _FILE) -> tuple[Signature, ...]:
    try:
        return msgspec.toml.decode(path.read_bytes(), type=_Signatures).issue
    except msgspec.DecodeError as error:
        raise UsageError(f"{path.name}: {error}") from None


def patterns() -> list[str]:
    """Return every regular expression that an entry looks for."""
    return [pattern for signature in load() for pattern in (*signature.text, *signature.unless_text)]


def clues_in(output: str) -> tuple[str, ...]:
    """Return the parts of a program's output that an entry looks for. They need not be in its last error."""
    return tuple(match[0] for pattern in dict.fromkeys(patterns()) if (match := re.search(pattern, output)))


def matching(
    machine: Machine, text: Iterable[str], *, failure: FailureKind | None, gpu: GpuState | None = None
) -> list[KnownIssue]:
    """Return the issues whose every condition holds. A fact that is not known meets no condition.

    `text` is the kernel's log, error messages and stack frames. `failure` is None if nothing has failed.
    """
    gpu = gpu or GpuState()
    kernels = [queue.oldest.kernel or "" for queue in gpu.queues if queue.is_stuck and queue.oldest]
    whole = "\n".join([*text, *kernels])
    settings = {
        *machine.boot_parameters,
        *(f"amdgpu.{name}={value}" for name, value in machine.amdgpu.items()),
        *(f"{name}={value}" for name, value in machine.flags.items()),
    }
    found = []
    for issue in load():
        if settings.intersection(issue.unless_set) or any(re.search(text, whole) for text in issue.unless_text):
            continue
        conditions = [*_on_the_machine(issue, machine), *_on_the_failure(issue, whole, failure, gpu)]
        if all(holds for holds, _ in conditions):
            because = ", ".join(reason for _, reason in conditions)
            found.append(KnownIssue(issue.title, because, issue.advice, issue.url))
    return found


def _on_the_machine(issue: Signature, machine: Machine) -> Iterator[tuple[bool, str]]:
    """For each of the issue's conditions on the machine, yield whether it holds and the phrase that says so."""
    target = machine.true_target or ""
    if issue.targets:
        yield any(fnmatch.fnmatchcase(target, wanted) for wanted in issue.targets), f"the card is a {target}"
    if issue.least_cards:
        count = machine.targets.count(target)
        yield count >= issue.least_cards, f"there are {count} of them"
    if issue.mes_firmware is not None:
        firmware = machine.card.firmware.get("mes_fw_version", "") if machine.card else ""
        is_it = re.fullmatch(f"0x0*{issue.mes_firmware:x}", firmware.lower())
        yield bool(is_it), f"its MES firmware is {issue.mes_firmware:#x}"
    if issue.kernel:
        yield machine.kernel in issue.kernel, f"the kernel is {machine.kernel}"
    if issue.rocm:
        version = machine.rocm_version or machine.rocm or machine.system_rocm
        yield version in issue.rocm, f"ROCm is {version}"


def _on_the_failure(
    issue: Signature, text: str, failure: FailureKind | None, gpu: GpuState
) -> Iterator[tuple[bool, str]]:
    if issue.failure:
        yield failure == issue.failure, f"the failure is {_FAILURES[issue.failure]}"
    is_busy = any((card.busy_percent or 0) >= _FULLY_BUSY for card in gpu.cards)
    if issue.gpu == "busy while stuck":
        yield is_busy and any(queue.is_stuck for queue in gpu.queues), "it is fully busy while a queue is stuck"
    if issue.gpu == "busy while idle":
        is_idle = bool(gpu.queues) and all(q.read == q.write and q.moving is False for q in gpu.queues)
        yield is_busy and is_idle, "it is fully busy while these queues are empty"
    for pattern in issue.text:
        match = re.search(pattern, text)
        yield bool(match), f'"{match[0][:80] if match else ""}" was seen'


def _numbers(version: str) -> tuple[int, ...]:
    leading = re.match(r"\d{1,9}(\.\d{1,9})*", version)
    return tuple(map(int, leading[0].split("."))) if leading else ()
