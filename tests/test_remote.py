"""Behind a real sshd and a real single-node Slurm, both started here on loopback."""

import contextlib
import getpass
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from harness import alive, as_json, calls, probes, program, started, wait_until, write

HANGS = "signal.signal(signal.SIGTERM, signal.SIG_IGN)\ntime.sleep(600 * (n > 32))"


def installed(*names):
    paths = [shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in names]
    if not all(paths) or os.geteuid() != 0:
        pytest.skip(f"needs root and {', '.join(names)}")
    return paths


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def daemon(*argv):
    with open("daemons.log", "a") as log, subprocess.Popen(list(map(str, argv)), stdout=log, stderr=log) as process:
        try:
            yield
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()


@pytest.fixture
def ssh(tmp_path):
    sshd, _ = installed("sshd", "ssh")
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    port = free_port()
    config = write(
        "sshd_config",
        f"ListenAddress 127.0.0.1:{port}\nHostKey {tmp_path}/host_key\nAuthorizedKeysFile {tmp_path}/user_key.pub\n"
        "StrictModes no\nPidFile none\nPasswordAuthentication no\nUsePAM yes\n",
    )
    os.makedirs("/run/sshd", exist_ok=True)
    client = (
        "-F none -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=ERROR"
    )
    launcher = f"ssh {client} -i {tmp_path}/user_key -p {port} {getpass.getuser()}@127.0.0.1"
    with daemon(sshd, "-D", "-e", "-f", config):
        wait_until(lambda: subprocess.run([*launcher.split(), "true"], capture_output=True).returncode == 0, 30)
        yield launcher


@pytest.fixture
def srun(tmp_path, monkeypatch):
    munged, slurmctld, slurmd, _ = installed("munged", "slurmctld", "slurmd", "srun")
    Path("munge.key").write_bytes(os.urandom(64))
    Path("munge.key").chmod(0o600)
    host = socket.gethostname().partition(".")[0]
    config = write(
        "slurm.conf",
        f"""\
        ClusterName=test
        SlurmctldHost={host}(127.0.0.1)
        SlurmctldPort={free_port()}
        SlurmdPort={free_port()}
        SlurmUser=root
        AuthInfo=socket={tmp_path}/munge.socket
        CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        MpiDefault=none
        StateSaveLocation={tmp_path}/state
        SlurmdSpoolDir={tmp_path}/spool
        SlurmctldPidFile={tmp_path}/slurmctld.pid
        SlurmdPidFile={tmp_path}/slurmd.pid
        NodeName={host} NodeAddr=127.0.0.1 CPUs=1
        PartitionName=test Nodes={host} Default=YES
        """,
    )
    monkeypatch.setenv("SLURM_CONF", str(config))
    files = [f"--{name}-file={tmp_path}/munge.{name}" for name in ("key", "pid", "seed")]
    with contextlib.ExitStack() as running:
        running.enter_context(daemon(munged, "-F", "--force", f"--socket={tmp_path}/munge.socket", *files))
        wait_until(Path("munge.socket").exists, 30)
        running.enter_context(daemon(slurmctld, "-D"))
        running.enter_context(daemon(slurmd, "-D"))
        wait_until(
            lambda: "idle\n" in subprocess.run(["sinfo", "-ho", "%t"], capture_output=True, text=True).stdout
        )
        yield "srun --unbuffered"


@pytest.mark.parametrize("way", ["ssh", "srun"])
def test_a_hang_is_found_and_killed_on_the_remote_side(way, request):
    options = (
        "--launcher",
        request.getfixturevalue(way),
        "--dim",
        "n=100",
        "--timeout",
        2,
        "--startup-timeout",
        60,
    )
    finding = as_json("run", *options, "--", program(HANGS), "{n}").finding
    assert (finding["verdict"], finding["smallest"]["dims"], finding["confirmed"]) == ("hang", {"n": 33}, True)
    assert not any(alive(pid) for _, pid in calls())


def test_a_lost_connection_leaves_nothing_running_and_the_search_goes_on(ssh):
    launcher = write("launcher.sh", f'#!/bin/sh\necho $$ > ssh.pid\necho "a banner"\nexec {ssh} "$@"\n')
    fault = program("time.sleep(600 * (not os.path.exists('cut')))\nsys.exit(n > 5)")
    with started(
        "run", "--launcher", f"sh {launcher}", "--dim", "n=9", "--timeout", 500, "--", fault, "{n}"
    ) as tool:
        wait_until(calls)
        wait_until(lambda: "sleep" in Path(f"/proc/{calls()[0][1]}/wchan").read_text())
        Path("cut").touch()
        os.kill(int(Path("ssh.pid").read_text()), signal.SIGKILL)
        out, _ = tool.communicate(timeout=120)
    assert tool.returncode == 1 and "n from 6 up" in out
    wait_until(lambda: not any(alive(pid) for _, pid in calls()))


def test_a_search_outlives_the_simulated_crash_of_the_test_machine():
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace, to give the remote side a boot id of its own")
    write("boot_id", "first")
    bind = 'mount --bind boot_id /proc/sys/kernel/random/boot_id; echo $$ > remote.pid; exec "$@"'
    launcher = write("launcher.sh", f"exec unshare --mount sh -c '{bind}' sh \"$@\"")
    crash = """
        if n > 32:
            open("boot_id", "w").write(str(os.getpid()))
            os.kill(int(open("remote.pid").read()), signal.SIGKILL)
            time.sleep(600)
    """
    options = ("--launcher", f"sh {launcher}", "--python", sys.executable, "--dim", "n=100", "--out", "out")
    ran = as_json("run", *options, "--", program(crash), "{n}")
    assert (ran.code, ran.finding["verdict"], ran.finding["smallest"]["dims"]) == (1, "hang", {"n": 33})
    assert [case["dims"]["n"] for case, outcome in probes() if outcome.get("fatal") and not case["env"]] == [
        100,
        33,
    ]
