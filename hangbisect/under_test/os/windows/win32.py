"""The Windows API calls that the standard library lacks, with their types."""

from __future__ import annotations

import _winapi
import contextlib
import ctypes
from ctypes import c_int, c_int64, c_size_t, c_ulong, c_void_p, c_wchar_p
from typing import Any, Iterator, NamedTuple, Sequence

QUERY, SYNCHRONIZE, READ_MEMORY, SUSPEND_RESUME = 0x1000, 0x100000, 0x410, 0x800  # rights to a process
_QUERY_TOKEN, _TOKEN_USER = 8, 1
INVALID_HANDLE = c_void_p(-1).value
# Our own copies, since the types that are set on `ctypes.windll` would be the traced program's too.
_kernel32, _ntdll = (ctypes.WinDLL(name, use_last_error=True) for name in ("kernel32", "ntdll"))


def _declare(name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(_ntdll if name.startswith("Nt") else _kernel32, name)
    function.restype, function.argtypes = result, arguments
    return function


AssignProcessToJobObject = _declare("AssignProcessToJobObject", c_int, c_void_p, c_void_p)
CreateEvent = _declare("CreateEventW", c_void_p, c_void_p, c_int, c_int, c_wchar_p)
CreateFile = _declare("CreateFileW", c_void_p, c_wchar_p, c_ulong, c_ulong, c_void_p, c_ulong, c_ulong, c_void_p)
CreateJobObject = _declare("CreateJobObjectW", c_void_p, c_void_p, c_wchar_p)
EnumProcessModules = _declare("K32EnumProcessModules", c_int, c_void_p, c_void_p, c_ulong, c_void_p)
GenerateConsoleCtrlEvent = _declare("GenerateConsoleCtrlEvent", c_int, c_ulong, c_ulong)
GetConsoleMode = _declare("GetConsoleMode", c_int, c_void_p, c_void_p)
GetConsoleOutputCP = _declare("GetConsoleOutputCP", c_ulong)
GetFileType = _declare("GetFileType", c_ulong, c_void_p)
GetModuleFileNameEx = _declare("K32GetModuleFileNameExW", c_ulong, c_void_p, c_void_p, c_void_p, c_ulong)
GetNamedPipeServerProcessId = _declare("GetNamedPipeServerProcessId", c_int, c_void_p, c_void_p)
GetProcessId = _declare("GetProcessId", c_ulong, c_void_p)
GetProcessIoCounters = _declare("GetProcessIoCounters", c_int, c_void_p, c_void_p)
GetProcessTimes = _declare("GetProcessTimes", c_int, *[c_void_p] * 5)
GlobalMemoryStatusEx = _declare("GlobalMemoryStatusEx", c_int, c_void_p)
LocalFree = _declare("LocalFree", c_void_p, c_void_p)
LockFile = _declare("LockFile", c_int, c_void_p, c_ulong, c_ulong, c_ulong, c_ulong)
NtOpenProcessToken = _declare("NtOpenProcessToken", c_int, c_void_p, c_ulong, c_void_p)
NtQueryInformationToken = _declare("NtQueryInformationToken", c_int, c_void_p, c_int, c_void_p, c_ulong, c_void_p)
NtQueryInformationProcess = _declare(
    "NtQueryInformationProcess", c_int, c_void_p, c_int, c_void_p, c_ulong, c_void_p
)
NtQuerySystemInformation = _declare("NtQuerySystemInformation", c_int, c_int, c_void_p, c_ulong, c_void_p)
NtResumeProcess = _declare("NtResumeProcess", c_int, c_void_p)
OpenProcess = _declare("OpenProcess", c_void_p, c_ulong, c_int, c_ulong)
QueryInformationJobObject = _declare(
    "QueryInformationJobObject", c_int, c_void_p, c_int, c_void_p, c_ulong, c_void_p
)
ReadProcessMemory = _declare("ReadProcessMemory", c_int, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p)
ResetEvent = _declare("ResetEvent", c_int, c_void_p)
SetConsoleCtrlHandler = _declare("SetConsoleCtrlHandler", c_int, c_void_p, c_int)
SetConsoleMode = _declare("SetConsoleMode", c_int, c_void_p, c_ulong)
SetConsoleOutputCP = _declare("SetConsoleOutputCP", c_int, c_ulong)
SetErrorMode = _declare("SetErrorMode", c_ulong, c_ulong)
SetEvent = _declare("SetEvent", c_int, c_void_p)
SetInformationJobObject = _declare("SetInformationJobObject", c_int, c_void_p, c_int, c_void_p, c_ulong)
TerminateJobObject = _declare("TerminateJobObject", c_int, c_void_p, c_ulong)
WaitForMultipleObjects = _declare("WaitForMultipleObjects", c_ulong, c_ulong, c_void_p, c_int, c_ulong)


def checked(result: int | None) -> int:
    """Return the result of a Windows call if it succeeded, and raise its error otherwise."""
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def wait_for_any(handles: Sequence[int], seconds: float) -> bool:
    """Wait until one of these events is set or processes has ended, and return whether that happened."""
    array = (c_void_p * len(handles))(*handles)
    return bool(WaitForMultipleObjects(len(handles), array, False, max(0, round(seconds * 1000))) < len(handles))


@contextlib.contextmanager
def opened_process(pid: int, rights: int) -> Iterator[int | None]:
    """Yield a handle, or None if the process is gone or not ours to open."""
    handle = OpenProcess(rights, False, pid) if 0 < pid < 2**32 else None
    try:
        yield handle
    finally:
        if handle:
            _winapi.CloseHandle(handle)


def creation_time(process: int) -> int:
    """Return when the process began, in tenths of a microsecond since 1601."""
    times = [c_int64() for _ in range(4)]
    GetProcessTimes(process, *map(ctypes.byref, times))
    return times[0].value


def user_of(process: int) -> bytes | None:
    """Return the security identifier of the process's user."""
    token, size, answer = c_void_p(), c_ulong(), ctypes.create_string_buffer(128)
    if NtOpenProcessToken(process, _QUERY_TOKEN, ctypes.byref(token)) or not token.value:
        return None
    has_failed = NtQueryInformationToken(token, _TOKEN_USER, answer, len(answer), ctypes.byref(size))
    _winapi.CloseHandle(token.value)
    return None if has_failed else answer.raw[16 : size.value]  # after a pointer to it, and some flags


class MemoryStatus(NamedTuple):
    total: int
    free: int
    total_to_commit: int  # with the page file
    free_to_commit: int


def memory_status() -> MemoryStatus:
    status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which begins with its own size
    GlobalMemoryStatusEx(status)
    return MemoryStatus(*status[1:5])


def console_mode(handle: int) -> int | None:
    """Return the mode of a console, and None for anything else. `isatty` is true of NUL too."""
    mode = c_ulong()
    return mode.value if GetConsoleMode(handle, ctypes.byref(mode)) else None


def maker_of_pipe(handle: int) -> int | None:
    """Return the pid of the process that made a pipe, named or not, and None for any other handle."""
    pid = c_ulong()
    return pid.value if GetNamedPipeServerProcessId(handle, ctypes.byref(pid)) else None


def signed_status(code: int) -> int:
    """Return the exit code, made negative if it is a Windows exception code, as a signal is on Linux."""
    is_an_exception = code >> 16 in (0x8000, 0xC000) or code >> 28 == 0xE
    return code - 2**32 if is_an_exception else code
