"""Running hangbisect as a user does. Every fault that the tests plant is simulated."""

import ast
import contextlib
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import hangbisect.cli as cli
from hangbisect import make_case
from hangbisect.codegen.kinds import script_of
from hangbisect.model.case import sequence
from hangbisect.ops import catalogue

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
DATA = Path(__file__).parent / "data"
COMMAND = [sys.executable, "-m", "hangbisect"]
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["pytest", "pydantic.types", "hangbisect.api", "hangbisect.cli.actions"])
# Each probe with other flags imports torch anew. Tests that are not about cures spare themselves those.
NO_CPU_FLAGS = ("--keep=OMP_NUM_THREADS", "--keep=ATEN_CPU_CAPABILITY", "--keep=ONEDNN_MAX_CPU_ISA")
SHAPES = {
    "linear": ["70x33", "1x1"],
    "matmul": ["9x31x300", "3x9x31x17"],
    "attention": ["2x3x40x16", "1x1x1x8"],
    "softmax": ["5000", "2x3x7x50"],
    "conv": ["2x4x9x11"],
    "ffn": ["32x200"],
    "memcpy": ["1001", "4x1KiB"],
    "alloc": ["3x1KiB"],
}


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


def hangbisect(*args, env=None, tool=COMMAND, **more):
    """In a fork that has the tool imported, since there are hundreds of runs. With `more`, in a new Python."""
    args, env = list(map(str, args)), os.environ | (env or {})
    if more or tool != COMMAND:
        done = subprocess.run([*tool, *args], capture_output=True, text=True, timeout=420, env=env, **more)
        ran = Ran(done.returncode, done.stdout, done.stderr)
    else:
        with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
            process = FORKS.Process(target=as_the_tool, args=(args, env, out.name, err.name))
            process.start()
            process.join(420)
            process.kill()
            ran = Ran(process.exitcode, out.read(), err.read())
    assert 'hangbisect/cli/actions.py", line' not in ran.err, ran.err
    return ran


def as_the_tool(args, env, *outputs):
    os.environ.clear()
    os.environ.update(env)
    for fd, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), fd)
    sys.argv[1:] = args
    cli.main()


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


def planted(op, condition, action="time.sleep(600)"):
    """A setup file with a fault in an op's kernel. `condition` sees the kernel's arguments as `a`."""
    return write(
        "setup.py",
        f"""
        import os, time, torch, warnings
        warnings.simplefilter("ignore")
        library, real = torch.library.Library("aten", "IMPL"), torch.library.get_kernel("aten::{op}", "CPU")
        def faulty(keys, *a, **named):
            if {condition}:
                {action}
            return real.call_boxed(keys, *a, **named)
        library.impl("{op}", faulty, "CPU", with_keyset=True)
        """,
    )


def journal(folder="out"):
    path = Path(folder, "journal.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def probes(folder="out"):
    """(case, outcome) for each finished probe that is not a control."""
    records = journal(folder)
    starts = {r["id"]: r for r in records if r["type"] == "start" and r.get("role", "case") == "case"}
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


def every_case():
    """Each value of each choice, in each dtype."""
    for op, dtype in itertools.product(catalogue.COMMANDS, ("fp32", "fp16", "bf16")):
        choices = [{choice.name: value} for choice in op.choices for value in choice.values]
        for shape, options in itertools.product(SHAPES[op.name], [*choices, {"inputs": "copied", "repeat": 2}]):
            yield make_case(op.name, shape, dtype=dtype, **options)
    yield make_case("conv", "1x4x20x9", kernel="5x1", stride=2, padding="0x1", dilation=2, groups=2, out_channels=6)
    yield make_case("memcpy", "3x100", pitch=256, offset=200, warmup=1)
    yield make_case("attention", "1x2x9x8", kv=30, causal=True, backend="manual")
    yield sequence([make_case("linear", "8x4"), make_case("linear", "2x8"), make_case("softmax", 9)], feed=True)


def render(case, context):
    return script_of(case, context).text


def run_scripts(scripts, prelude=""):
    """In one process, for speed. Returns the exception that each raised, if any."""
    driver = f"""{prelude}
import contextlib, io
raised = []
for script in {scripts!r}:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            exec(script, {{}})
        raised.append(None)
    except Exception as error:
        raised.append(repr(error))
print(raised)"""
    return ast.literal_eval(subprocess.check_output([sys.executable, write("driver.py", driver)], text=True))
