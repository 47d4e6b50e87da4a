"""Only under_test/os knows the operating system, and its interface works on processes that we did not start."""

import ast
import fcntl
import os
import re
import subprocess
import sys

import pytest
from harness import ROOT, alive, wait_until, write

from hangbisect.under_test.common.protocol import KernelLog
from hangbisect.under_test.os import processes
from hangbisect.under_test.os.linux.system_log import without_others_faults
from hangbisect.under_test.supervisor.sampling import find_sampler
from hangbisect.under_test.supervisor.tree import ObservedTree

PACKAGE = ROOT / "hangbisect"
SYSTEM_MODULES = {"linux", "fcntl", "termios", "tty", "pty", "resource", "select", "selectors", "socket"}
SYSTEM_CALLS = re.compile(
    r"os\.(fork|register_at_fork|kill|killpg|setsid|waitpid|waitid|WIF\w+|fdatasync|posix_\w+|mkfifo|openpty|set_blocking)"
    r"|signal\.(SIG(?!INT|_)\w+|Signals|set_wakeup_fd|setitimer|alarm)|faulthandler\.register|mmap\.(PROT|MAP)_\w+"
)
SYSTEM_ARGUMENTS = {"pass_fds", "start_new_session", "preexec_fn"}
SYSTEM_TEXT = re.compile(r"/(proc|sys|dev|var/tmp)(/.*)?|sh")
# workaround.py is one file that runs without hangbisect, so it cannot use the interface.
STANDALONE = ("under_test/workaround", "ops/under_test")


def imported_names(node):
    if isinstance(node, ast.ImportFrom):
        return {*(node.module or "").split("."), *(alias.name for alias in node.names)}
    if isinstance(node, ast.Import):
        return {part for alias in node.names for part in alias.name.split(".")}
    return set()


def uses_of_the_system(source):
    for node in ast.walk(ast.parse(source)):
        yield from imported_names(node) & SYSTEM_MODULES
        if isinstance(node, ast.Attribute) and SYSTEM_CALLS.fullmatch(ast.unparse(node)):
            yield ast.unparse(node)
        elif isinstance(node, ast.keyword) and node.arg in SYSTEM_ARGUMENTS:
            yield node.arg
        elif isinstance(node, ast.Constant) and SYSTEM_TEXT.fullmatch(str(node.value)):
            yield node.value


@pytest.mark.parametrize(
    "source", ["from ..os.linux import disk", "os.fork()", "open(f'/proc/{pid}')", "run(['sh', '-c', line])"]
)
def test_a_use_of_the_system_is_noticed(source):
    assert list(uses_of_the_system(source))


def test_only_the_os_package_knows_the_system():
    paths = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")]
    portable = [path for path in paths if not str(path).startswith(("under_test/os/", *STANDALONE))]
    assert [(str(path), use) for path in portable for use in uses_of_the_system((PACKAGE / path).read_text())] == []


@pytest.mark.parametrize(("one", "other"), [("tracer", "supervisor"), ("supervisor", "tracer")])
def test_the_tracer_and_the_supervisor_do_not_import_each_other(one, other):
    for path in (PACKAGE / "under_test" / one).rglob("*.py"):
        assert not any(other in imported_names(node) for node in ast.walk(ast.parse(path.read_text()))), path


def test_a_tree_is_seen_from_a_process_that_is_younger_and_no_relative():
    looker = "from hangbisect.under_test.os import processes\nprint(processes.descendants({})[0].name)"
    with subprocess.Popen(["sh", "-c", "cat; true"], stdin=subprocess.PIPE) as shell:
        wait_until(lambda: [task.name for task in processes.descendants(shell.pid)] == ["cat"])
        assert subprocess.check_output([sys.executable, "-c", looker.format(shell.pid)], text=True) == "cat\n"


@pytest.mark.parametrize(
    ("waiting", "is_holder_known"),
    [("fcntl.flock(open(path), fcntl.LOCK_EX)", True), ("filelock.FileLock(path).acquire()", False)],
)
def test_a_snapshot_names_the_lock_that_is_waited_for_and_leaves_the_process_running(waiting, is_holder_known):
    lock = write("cache.lock", "")
    script = write("app.py", f"import fcntl, filelock\npath = {str(lock)!r}\nprint(flush=True)\n{waiting}")
    with lock.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        app = subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE)
        app.stdout.readline()
        tree = ObservedTree(app.pid, find_sampler(None))
        wait_until(lambda: tree.snapshot().processes[0].threads[0].lock_file, 20)
        thread = tree.snapshot().processes[0].threads[0]
        assert thread.lock_file.endswith("/cache.lock") and thread.python[-1].endswith("app.py:4 in <module>")
        assert thread.lock_holder == (os.getpid() if is_holder_known else None) and alive(app.pid)
    assert app.wait(30) == 0


def amd_fault(name, pid):
    details = (
        "[gfxhub] page fault (src_id:0 ring:40 vmid:3 pasid:32770)",
        f" in process {name} pid {pid} thread {name} pid {pid + 1})",
        "  in page starting at address 0x00007f0000001000 from client 27",
        "GCVM_L2_PROTECTION_FAULT_STATUS:0x00341051",
        "\t MORE_FAULTS: 0x1",
    )
    return tuple(f"amdgpu 0000:03:00.0: amdgpu: {detail}" for detail in details)


def xid(number, name, pid):
    return (f"NVRM: Xid (PCI:0000:01:00): {number}, pid={pid}, name={name}, Ch 00000008",)


RESET = ("amdgpu 0000:03:00.0: amdgpu: GPU reset begin!",)


def test_another_processs_fault_is_left_out_and_what_hits_the_whole_card_is_kept():
    own, for_all = amd_fault("python", 50) + xid(31, "python", 50), RESET + xid(79, "Xorg", 7)
    log = KernelLog("/dev/kmsg", xid(31, "python", 70) + own + amd_fault("python", 70) + for_all)
    assert without_others_faults(log, {50: "python"}, in_a_container=False) == KernelLog("/dev/kmsg", own + for_all)


def test_in_a_container_only_the_name_tells_and_the_log_says_so():
    log = KernelLog("/dev/kmsg", amd_fault("blender", 50) + xid(31, "python", 9000))
    kept = without_others_faults(log, {50: "python"}, in_a_container=True)
    assert kept.lines == xid(31, "python", 9000) and "may be another process's" in kept.problem
