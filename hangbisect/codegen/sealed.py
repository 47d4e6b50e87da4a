"""Turns text that holds a secret's placeholder into Python that fills the secret in from the environment."""

from collections.abc import Mapping

from hangbisect.under_test.common.secrets import CARRIER, PLACEHOLDER, names_in

_WITH_SECRETS = f'''\
import os, re, sys


def with_secrets(text, given=dict(os.environ)):
    """No secret is written here. Each comes from the environment variable that its placeholder names."""
    def value(match):
        for name in ("{CARRIER}" + match[1], match[1]):
            if name in given:
                return given[name]
        print("a secret is missing: set", match[1], "in the environment", file=sys.stderr)
        sys.exit(125)

    return re.sub(r"{PLACEHOLDER.pattern}", value, text)

'''


def helper_for(*values: object) -> list[str]:
    """Return the definition of `with_secrets`, which `literal` relies on, if any of these values holds a secret."""
    return [_WITH_SECRETS] if names_in(values) else []


def literal(value: object) -> str:
    """Return Python for the value, in which each secret's placeholder is read from the environment."""
    if not names_in(value):
        return ascii(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!a}: {literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    return f"with_secrets({value!a})"


def executed(source: str) -> str:
    """Return Python that fills in the source's secrets, which may be in any kind of literal, and runs it."""
    lines = "\n".join(f"    {line!a}" for line in source.splitlines(keepends=True))
    return f'exec(compile(with_secrets(\n{lines}\n), "<setup>", "exec"))'
