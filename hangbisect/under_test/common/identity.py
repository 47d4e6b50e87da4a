"""Removes the home folder and the host's name from text."""

from __future__ import annotations

import os
import platform
import re

# A machine is often named after its system or its job, and those words are also in facts, stacks and messages.
_ORDINARY_WORD = re.compile(
    r"localhost|linux|ubuntu|debian|fedora|arch|docker|amd|nvidia|radeon|rocm|cuda|hip|[cg]pu|(?:py)?torch|python"
    r"|gfx\w+|mi\d+x?|[ahv]100|b?fp?\d+|model|test|train|dev|main|host|node|server|client|worker|master|machine"
    r"|desktop|workstation|home|work|user|root|admin|local|build|runner|run|data|device|driver|kernel|memory"
    r"|process|thread|system|default|compute|tensor|linear|conv|attention|probe|hang|error|case|file|app|ai|ml",
    re.IGNORECASE,
)
_ANY_HOME = re.compile(r"(?<![\w.-])(?:(?:/var)?/(?:home|Users)/|[A-Za-z]:[/\\]+Users[/\\]+)[\w.@~-]+")


def home_pattern() -> re.Pattern[str]:
    home = os.path.expanduser("~").rstrip("/")
    # A path of Windows may be written with either slash, and with doubled ones in a repr.
    spelled = r"(?:/|\\+)".join(map(re.escape, home.split("\\")))
    return re.compile(rf"(?<![\w.-]){spelled}(?![\w-]|\.\w)" if home else "(?!)")


def without_identity(text: str) -> str:
    """Take the home folder and the host's name out of text that may end up in a bug report."""
    text = _ANY_HOME.sub("~", home_pattern().sub("~", text))
    for name in filter(None, (platform.node(), platform.node().partition(".")[0])):
        text = re.sub(_host_pattern(name), "HOST", text)
    return text


def _host_pattern(name: str) -> str:
    if name == "localhost":
        return "(?!)"
    host = re.escape(name)
    # Where a word is surely a host: after a user or a scheme, before a port, or at the start of NCCL's lines.
    as_a_host = rf"(?:(?<=\w@)|(?<=://)){host}(?![\w-])|(?<![\w./-]){host}(?=:\d\d+\b)"
    if _ORDINARY_WORD.fullmatch(name) or name.isdigit() or len(name) < 2:
        return as_a_host
    if name.isalpha():  # it may still be an ordinary word, so it is kept where it is part of a path or of code
        return rf"{as_a_host}|(?<![\w./-]){host}(?![\w/(\[=-]|\.\w| =)"
    return rf"(?<![\w-]){host}(?![\w-])"
