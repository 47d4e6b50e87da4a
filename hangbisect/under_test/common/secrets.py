"""Keeping secrets out of a run's folder.

What the user gives is sealed: a placeholder names the variable that holds the value, and is filled in only on the
way to a process. What comes back from a process is hidden, for good.
"""

from __future__ import annotations

import itertools
import json
import os
import re
import sys
from typing import Callable, Iterable, Mapping, Sequence
from urllib.parse import quote

from . import secret_forms
from .secret_forms import Span

MASK = "<secret>"
PLACEHOLDER = re.compile(r"<secret:(\w+)>")
# Under this prefix a probe is given a secret, so that no variable of the user's is changed.
CARRIER = "HANGBISECT_SECRET_"
_LOGIN = re.compile(r"[\w.@-]+:(?=\S*\d)(?=\S*[A-Za-z])\S{6,}")  # and not Docker's user and group
_SHORTEST_LINE = 20  # of a value of many lines, such as a private key, that is hidden by itself


def placeholder(name: str) -> str:
    return f"<secret:{name}>"


def names_in(value: object) -> list[str]:
    """Those of the placeholders anywhere in it."""
    return PLACEHOLDER.findall(repr(value))


class Secrets:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment = dict(environment)
        self._values: dict[str, str] = {}  # by the names that placeholders use
        self._spellings: set[str] = set()  # of these values and of their secret parts
        for name, value in environment.items():
            if name.startswith(CARRIER):
                self._add(name[len(CARRIER) :], value)
        carried = set(self._values.values())
        for name, value in environment.items():
            if value not in carried and name not in self._values and _holds_a_secret(name, value):
                self._add(name, value)

    def _add(self, name: str, value: str) -> None:
        self._values[name] = value
        parts = [value[span.start : span.end] for span in secret_forms.spans(value, is_command=True)]
        for part in (value, *parts, *(line for line in value.splitlines() if len(line) >= _SHORTEST_LINE)):
            self._spellings |= {part, json.dumps(part)[1:-1], quote(part, safe="", errors="replace")}

    def take_from_environment(self, names: Iterable[str]) -> list[str]:
        """Returns those that are not there."""
        missing = []
        for name in sorted(set(names) - self._values.keys()):
            if name in self._environment:
                self._add(name, self._environment[name])
            else:
                missing.append(name)
        return missing

    def _sealed(self, name: str, value: str) -> str:
        """A value keeps the name that it has. A new one takes no name that means something else here."""
        holders = [known for known in (name, *self._values) if self._values.get(known) == value]
        numbered = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        free = (n for n in numbered if n not in self._values and self._environment.get(n, value) == value)
        chosen = holders[0] if holders else next(free)
        self._add(chosen, value)
        return placeholder(chosen)

    def seal_variable(self, name: str, value: str) -> str:
        """The whole value, so that the variable itself is all that a resumed run needs."""
        is_secret = _holds_a_secret(name, value) or (self._known_spans(value) and not names_in(value))
        return self._sealed(name, value) if is_secret else value

    def seal_words(self, words: Sequence[str]) -> list[str]:
        sealed = []
        for before, word in zip(["", *words], words):
            name, equals, value = word.partition("=")
            is_one_setting = equals and re.fullmatch(r"--[\w.-]+=.*|[\w.+-]+=\S*", word, re.DOTALL)
            is_options_value = re.fullmatch(r"--?[A-Za-z][\w.-]*", before) and not word.startswith("-")
            is_a_login = before in ("--user", "-u") and _LOGIN.fullmatch(word)
            if is_a_login or (is_options_value and secret_forms.is_secret(before, word)):
                sealed.append(self._sealed(secret_forms.variable_name(before), word))
            elif is_one_setting and secret_forms.is_secret(name, value):
                sealed.append(f"{name}={self._sealed(secret_forms.variable_name(name), value)}")
            else:
                sealed.append(self.seal_text(word, is_command=True))
        return sealed

    def seal_text(self, text: str, *, is_command: bool) -> str:
        return self._replace(text, is_command, self._sealed)

    def hide(self, text: str) -> str:
        return self._replace(text, False, lambda name, value: MASK)

    def _replace(self, text: str, is_command: bool, by: Callable[[str, str], str]) -> str:
        kept = [Span(*match.span(), "") for match in PLACEHOLDER.finditer(text)]
        found = [*kept, *secret_forms.spans(text, self._spellings, is_command=is_command), *self._known_spans(text)]
        pieces, done = [], 0
        for start, end, name in sorted(found, key=lambda span: (span.start, -span.end)):
            if end > done:
                start = max(start, done)
                pieces += [text[done:start], by(name, text[start:end]) if name else text[start:end]]
                done = end
        return "".join([*pieces, text[done:]])

    def _known_spans(self, text: str) -> list[Span]:
        present = (one for one in self._spellings if one in text and secret_forms.is_distinctive(one))
        return [Span(*match.span(), "SECRET") for one in present for match in re.finditer(re.escape(one), text)]

    def reveal(self, text: str) -> str:
        """A placeholder that is not known stays."""
        return PLACEHOLDER.sub(lambda match: self._values.get(match[1], match[0]), text)

    def carriers(self, names: Iterable[str]) -> dict[str, str]:
        return {CARRIER + name: self._values[name] for name in names if name in self._values}


def _holds_a_secret(name: str, value: str) -> bool:
    if names_in(value):
        return False
    return secret_forms.is_secret(name, value) or any(secret_forms.spans(value, is_command=True))


def of_this_process() -> Secrets:
    """As they are now: a program may load some from a file."""
    secrets = Secrets(os.environ)
    secrets.seal_words(list(map(str, sys.argv)))  # a program may have put anything there
    return secrets
