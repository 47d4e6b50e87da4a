"""Running hangbisect as a user does. Every fault that the tests plant is simulated."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
DATA = Path(__file__).parent / "data"
COMMAND = [sys.executable, "-m", "hangbisect"]


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def finding(self):
        (finding,) = self.json["findings"]
        return finding

    @property
    def case(self):
        (case,) = self.json["cases"]
        return case


def hangbisect(*args, env=None, **more):
    done = subprocess.run(
        [*COMMAND, *map(str, args)],
        capture_output=True,
        text=True,
        timeout=420,
        env=os.environ | (env or {}),
        **more,
    )
    assert 'hangbisect/cli/actions.py", line' not in done.stderr, done.stderr
    return Ran(done.returncode, done.stdout, done.stderr)


def as_json(command, *args, **more):
    return hangbisect(command, "--json", *args, **more)


@contextlib.contextmanager
def started(*args, **more):
    pipe = subprocess.PIPE
    with subprocess.Popen([*COMMAND, *map(str, args)], stdout=pipe, stderr=pipe, text=True, **more) as process:
        try:
            yield process
        finally:
            process.kill()


def write(name, text):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def program(body, name="fault.py"):
    """A torch-free program with its first argument as `n`. It logs each call in calls.log."""
    head = f"""\
        import os, signal, sys, time
        n = int(sys.argv[1]) if sys.argv[1:] else None
        with open({str(Path("calls.log").absolute())!r}, "a") as log:
            print(n, os.getpid(), file=log)
        """
    return write(name, textwrap.dedent(head) + textwrap.dedent(body))


def calls():
    """(n, pid) for each call of the program so far."""
    text = Path("calls.log").read_text() if Path("calls.log").exists() else ""
    return [(n if n == "None" else int(n), int(pid)) for n, pid in map(str.split, text.splitlines())]


def patched_linear(body):
    """A setup file in which `body` sees each F.linear's `x`, `w` and result `y`."""
    return write(
        "setup.py",
        "import os, time, torch\nreal = torch.nn.functional.linear\nseen = []\n"
        "def linear(x, w, b=None):\n    y = real(x, w, b)\n"
        f"{textwrap.indent(textwrap.dedent(body), '    ')}\n    return y\n"
        "torch.nn.functional.linear = linear\n",
    )


def journal(folder="out"):
    path = Path(folder, "journal.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def probes(folder="out"):
    """(case, outcome) for each finished probe that is not a control."""
    records = journal(folder)
    starts = {r["id"]: r for r in records if r["type"] == "start" and r["entry"] is not None}
    return [(starts[r["id"]]["case"], r["outcome"]) for r in records if r["type"] == "end" and r["id"] in starts]


def simulate_reboot(folder="out"):
    path = Path(folder, "journal.jsonl")
    path.write_text(path.read_text().replace(Path("/proc/sys/kernel/random/boot_id").read_text().strip(), "0" * 32))


def alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    return False


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def cures(finding):
    return [cure["env"] | cure["choices"] for cure in finding["cures"]]
