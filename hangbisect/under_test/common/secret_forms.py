"""Recognises secrets by their name, their position or their format. A GPU's UUID or serial number counts as one."""

from __future__ import annotations

import re
from typing import Container, Iterator, NamedTuple

# These are matched against a name in capitals, with underscores between its words.
_SURE_NAME = re.compile(
    r"(?:TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|_PWD|(?:^|DB_|SQL_|REDIS_|SMTP_|PROXY_|USER_|ADMIN_|SSH)PASS"
    r"|(?:API|ACCESS|SECRET|PRIVATE|AUTH|LICENSE|ENCRYPTION|WANDB|OPENAI)_?KEY)$"
)
_POSSIBLE_NAME = re.compile(
    r"(?:^|_)(?:TOKEN|SECRETS?|PASSWORD|PASS|PAT|KEYS?|AUTH|AUTHORIZATION|CREDENTIALS?|COOKIE|SIG|SIGNATURE)(?:_|$)"
    r"(?!(?:.*_)?(?:FILE|PATH|DIR|SOCK|NAME|URL|TYPE)$)"
)
_MODELS_TOKEN = re.compile(
    r"(?:^|_)(?:PAD|EOS|BOS|UNK|SEP|CLS|MASK|STOP|START|END|SPECIAL|PLACEHOLDER|INITIALIZER|IMAGE|PER|MAX|MIN|NEW)"
    r"_TOKEN$"
)
_COMMON_VALUE = re.compile(
    r"|[01]|true|false|yes|no|on|off|none|null|auto|default|enabled|disabled|required|optional|unset|empty"
    r"|password|secret|token|<.*>|\[.*\]|\{\w+\}|\$\{?[A-Z_]+\}?|\$\(.*|\*+",
    re.IGNORECASE,
)

_NAME = re.compile(r"(?<![\w.-])-{0,2}[A-Za-z_][\w.-]{0,80}")
_HINT = re.compile(r"token|secret|pass|pwd|pat\b|key|auth|credential|cookie|sig", re.IGNORECASE)
_VALUE = re.compile(
    r"""["']?\]?(?:: str)?(?P<separator>[ \t]{0,9}[=:,][ \t]{0,9}|[ \t]{1,9})"""
    r"""(?:(?:\(\s{0,40})?[bfr]?(?P<quote>"{3}|'{3}|["'])(?P<quoted>(?:\\.|(?!(?P=quote))[^\\\n]){1,4000})(?P=quote)"""
    # A comma ends a bare value only before a space or another name.
    r"""|(?P<bare>(?![-=])(?:[^\s"'\\;&|),]|\\[^\w"'\\]|,(?!\s|$|\w{1,80}=)){1,4000}))"""
)
_SHAPES = re.compile(
    r"://[^\s/:@]{0,200}:(?P<PASSWORD>[^\s/\"\\]{1,400})@|://(?P<TOKEN>(?=[\w-]{0,40}\d)[\w-]{16,400})@"
    r"|\bsshpass -p ?['\"]?(?P<SSHPASS>[^\s'\"]+)"
    r"|\b(?:Bearer|Basic|Authorization: [Tt]oken) (?P<AUTHORIZATION>(?=[\w.~+/=-]{0,40}[\d=])[\w.~+/=-]{8,})"
    r"|\b(?P<HF_TOKEN>hf_(?=[a-z]{0,40}[A-Z\d])[A-Za-z\d]{12,}\b|hf_[a-z]{30,})"
    r"|(?<![\w-])(?P<API_KEY>(?:sk-|[sr]k_live_|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|nvapi-|wandb_v1_|gsk_)"
    r"(?=[a-z_-]{0,40}[A-Z\d]|[a-z]{20})[\w-]{12,}"
    r"|A[KS]IA[A-Z\d]{16}|AIza[\w-]{35}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})"
    r"|\b(?P<GPU_UUID>(?:GPU|MIG)-[\da-f]{8}[\da-f-]*)"
    r"|(?i:serial[ _]?n(?:umber|o)|unique[ _]id)[\"']? ?[:=] *[\"']?(?P<GPU_SERIAL>[\w-]{4,})"
)
_LONGEST_READ_AGAIN = 100  # values up to this long are rescanned for a nested name and value, which takes time


class Span(NamedTuple):
    start: int
    end: int
    name: str  # a name for an environment variable that could hold the secret


def variable_name(name: str) -> str:
    """Return the name in the style of an environment variable: `--api-key` and `apiKey` become API_KEY."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name, flags=re.ASCII).strip("_").upper()


def is_secret(name: str, value: str) -> bool:
    """Return whether this value of a variable or an option is a secret."""
    name = variable_name(name)
    if name.endswith("_VISIBLE_DEVICES"):
        return "GPU-" in value or "MIG-" in value
    if _COMMON_VALUE.fullmatch(value) or _MODELS_TOKEN.search(name):
        return False
    if _SURE_NAME.search(name):
        return not (name.endswith("TOKEN") and value.isdigit() and len(value) < 8)  # that is an id or a count
    is_path = value.startswith(("/", "./", "~", ".\\")) or value[1:3] == ":\\"
    return bool(_POSSIBLE_NAME.search(name)) and _looks_random(value) and not is_path


def _looks_random(value: str) -> bool:
    """Return whether the value has a long run of mixed digits, letters or cases, unlike `layer_12.weight`."""
    runs = re.findall(r"[A-Za-z\d]{7,}", value)
    return any(re.search(r"\d[A-Za-z]|[a-z][A-Z]{2}|[A-Za-z]\d{3}", run) or len(run) >= 14 for run in runs)


def is_distinctive(value: str) -> bool:
    """Return whether the value is unlikely to appear in other text by chance."""
    shortest = 10 if value.isdigit() else 8 if value.isalpha() else 6
    return len(value) >= shortest and not _COMMON_VALUE.fullmatch(value)


def spans(text: str, known: Container[str] = (), *, is_command: bool = False) -> Iterator[Span]:
    """Yield the span of each secret in the text.

    Outside a command, a value must look like a secret, whatever its name.
    """
    for match in _SHAPES.finditer(text):
        name = match.lastgroup or ""
        if not _COMMON_VALUE.fullmatch(match[name]) or match[name] in ("password", "secret"):
            yield Span(*match.span(name), name)
    read_up_to = 0
    for named in _NAME.finditer(text) if _HINT.search(text) else ():
        found = _VALUE.match(text, named.end()) if named.start() >= read_up_to and _HINT.search(named[0]) else None
        if found is None:
            continue
        if len(found[0]) > _LONGEST_READ_AGAIN:
            read_up_to = found.end()
        if _is_its_value(named[0], found, known, is_command):
            yield Span(*found.span("quoted" if found["quote"] else "bare"), variable_name(named[0]))


def _is_its_value(name: str, found: re.Match[str], known: Container[str], is_command: bool) -> bool:
    value, separator, is_option = found["quoted"] or found["bare"], found["separator"].strip(), name.startswith("-")
    if not is_secret(name, value):
        return False
    if value in known or (is_command and (is_option or separator == "=")):
        return True
    # With a comma it is a call such as setdefault("HF_TOKEN", "…"), or else a list of names.
    if found["quote"] and (separator in ("=", ":") or (separator and name.isupper() and not value.isupper())):
        return True
    looks_like_one = re.search(r"\d", value) and is_distinctive(value) and not re.search(r"[(\[]", value)
    return bool((separator or is_option) and looks_like_one)
