"""Keeps secrets out of a run's folder.

A secret in the user's input is sealed: replaced by a placeholder that names the variable holding it, and filled in
only on the way to a process. A secret in what comes back is masked for good by `Secrets.hide_in`, in values, just
before they are encoded to leave the Python under test. Encoded text is never rewritten, since that can break its
syntax.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import re
import sys
from typing import Any, Callable, Iterable, Mapping, Sequence
from urllib.parse import quote

from . import secret_forms
from .secret_forms import Span

MASK = "<secret>"
PLACEHOLDER = re.compile(r"<secret:(\w+)>")
# A probe gets each secret in a variable with this prefix, so that none of the user's variables is changed.
CARRIER = "HANGBISECT_SECRET_"
_LOGIN = re.compile(r"[\w.@-]+:(?=\S*\d)(?=\S*[A-Za-z])\S{6,}")  # user:password, but not Docker's user:group
_SHORTEST_LINE = 20  # in a multi-line secret, such as a private key, each line this long is hidden by itself too


class Encoded(str):
    """Text in an encoding, such as JSON or base64, which `hide_in` leaves as it is."""


def placeholder(name: str) -> str:
    return f"<secret:{name}>"


def names_in(value: object) -> list[str]:
    """Return the variable names of all placeholders anywhere in the value."""
    return PLACEHOLDER.findall(repr(value))


class Secrets:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = dict(environment)
        self._values: dict[str, str] = {}  # by the names that placeholders use
        self._spellings: set[str] = set()  # these values and their secret parts, plain and escaped
        self.learn(environment)

    def learn(self, environment: Mapping[str, str]) -> None:
        """Remember the secrets among these variables, and hide them from now on."""
        for name, value in environment.items():
            if name.startswith(CARRIER):
                self._add(name[len(CARRIER) :], value)
        carried = set(self._values.values())
        for name, value in environment.items():
            if value not in carried and _holds_a_secret(name, value):
                self._values.setdefault(name, value)
                self._add_spellings(value)

    def _add(self, name: str, value: str) -> None:
        self._values[name] = value
        self._add_spellings(value)

    def _add_spellings(self, value: str) -> None:
        parts = [value[span.start : span.end] for span in secret_forms.spans(value, is_command=True)]
        for part in (value, *parts, *(line for line in value.splitlines() if len(line) >= _SHORTEST_LINE)):
            # A new set, since another thread may be reading the old one.
            self._spellings = self._spellings | {part, json.dumps(part)[1:-1], quote(part, "", errors="replace")}

    def knows(self, value: str) -> bool:
        return value in self._spellings

    def take_from_environment(self, names: Iterable[str]) -> list[str]:
        """Learn the values of these variables, and return the names of those that are not set."""
        missing = []
        for name in sorted(set(names) - self._values.keys()):
            if name in self._environment:
                self._add(name, self._environment[name])
            else:
                missing.append(name)
        return missing

    def _sealed(self, name: str, value: str) -> str:
        """Remember a secret and return its placeholder, under the name that it has or else an unused one."""
        holders = [known for known in (name, *self._values) if self._values.get(known) == value]
        numbered = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        free = (n for n in numbered if n not in self._values and self._environment.get(n, value) == value)
        chosen = holders[0] if holders else next(free)
        self._add(chosen, value)
        return placeholder(chosen)

    def seal_variable(self, name: str, value: str) -> str:
        """Return a variable's value, or one placeholder for all of it if it holds a secret.

        A resumed run then needs only that variable to be set.
        """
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

    def hide_in(self, value: Any) -> Any:
        """Return the value as JSON's types, with secrets masked in its strings. Keys and numbers are kept."""
        if isinstance(value, Encoded):
            return value
        if isinstance(value, str):
            return self.hide(value)
        if isinstance(value, (list, tuple)):
            return [self.hide_in(item) for item in value]
        fields = vars(value) if dataclasses.is_dataclass(value) else value
        if isinstance(fields, dict):
            return {name: self._hidden_field(str(name), item) for name, item in fields.items()}
        return value

    def _hidden_field(self, name: str, value: Any) -> Any:
        is_named_secret = type(value) is str and not names_in(value) and secret_forms.is_secret(name, value)
        return MASK if is_named_secret else self.hide_in(value)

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
        """Replace each known placeholder by its value."""
        return PLACEHOLDER.sub(lambda match: self._values.get(match[1], match[0]), text)

    def carriers(self, names: Iterable[str]) -> dict[str, str]:
        return {CARRIER + name: self._values[name] for name in names if name in self._values}


def _holds_a_secret(name: str, value: str) -> bool:
    if names_in(value):
        return False
    return secret_forms.is_secret(name, value) or any(secret_forms.spans(value, is_command=True))


@functools.lru_cache(maxsize=None)
def of_this_process() -> Secrets:
    """Return the secrets in this process's environment and arguments. `follow_environment` keeps them current."""
    secrets = Secrets(os.environ)
    secrets.seal_words(list(map(str, getattr(sys, "argv", ()))))  # a program may have put anything there
    return secrets


def follow_environment(config_path: str) -> None:
    """Learn each secret that the program puts into `os.environ` from now on, and pass it to the supervisor.

    A program may load its keys from a file. The supervisor needs them too, since it reads the program's output.
    """
    # Read the environment now, or a later secret would be mistaken for one that the supervisor knows.
    of_this_process()
    environ: Any = type(os.environ)
    store = environ.__setitem__

    @functools.wraps(store)
    def store_and_learn(self: Any, key: Any, value: Any) -> None:
        store(self, key, value)
        name, text = os.fsdecode(key), os.fsdecode(value)
        if _holds_a_secret(name, text) and not of_this_process().knows(text):
            of_this_process().learn({name: text})
            with contextlib.suppress(OSError), open(late_secrets_path(config_path), "ab", buffering=0) as file:
                file.write(json.dumps({name: text}).encode() + b"\n")

    environ.__setitem__ = store_and_learn


def late_secrets_path(config_path: str) -> str:
    """Return the path that `follow_environment` writes to: in the supervisor's private folder, not a run's."""
    return f"{config_path}.secrets"
