"""What an exit status means: an exit code, a negated signal number, or a Windows exception as a negative number.

A status may come from another system than ours, through a launcher or a run's folder, so one file knows them all.
"""

from __future__ import annotations

_LINUX_SIGNALS = """HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP
TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"""
_SIGNALS = {number: f"SIG{name}" for number, name in enumerate(_LINUX_SIGNALS.split(), 1)}
_HIGHEST_SIGNAL = 127
_ACCESS_VIOLATION, _CTRL_C = 0xC0000005, 0xC000013A
_EXCEPTIONS = {
    0x80000003: "breakpoint",
    _ACCESS_VIOLATION: "access violation",
    0xC0000006: "in-page error",
    0xC000001D: "illegal instruction",
    0xC0000094: "division by zero",
    0xC00000FD: "stack overflow",
    0xC0000135: "missing DLL",
    0xC0000139: "missing function in a DLL",
    _CTRL_C: "Ctrl-C",
    0xC0000142: "failed start of a DLL",
    0xC0000374: "heap corruption",
    0xC0000409: "abort or failed security check",
    0xE06D7363: "uncaught C++ exception",
}


def crash_name(status: int) -> str | None:
    """Return the name of the crash, such as SIGSEGV, or None for an ordinary exit code."""
    if status >= 0:
        return None
    if -status <= _HIGHEST_SIGNAL:
        return _SIGNALS.get(-status, f"signal {-status}")
    return f"{_EXCEPTIONS.get(status + 2**32, 'exception')} (0x{status + 2**32:08X})"


def as_exit_code(status: int) -> int:
    """Return the exit code with which a shell would pass the status on."""
    return 128 - status if -_HIGHEST_SIGNAL <= status < 0 else status


def is_segfault(status: int | None) -> bool:
    """Return whether the process, or the one that its shell ran, died of a bad memory access."""
    return status in (-11, 128 + 11, _ACCESS_VIOLATION - 2**32)


def is_request_to_stop(number: int) -> bool:
    """Return whether a signal number, or a negated status, politely asks a process to end, as SIGTERM does."""
    return _SIGNALS.get(number) in ("SIGTERM", "SIGINT", "SIGHUP", "SIGPIPE") or number == 2**32 - _CTRL_C


def is_kill(number: int) -> bool:
    """Return whether a signal is the one that ends a process at once, and cannot be caught."""
    return _SIGNALS.get(number) == "SIGKILL"
