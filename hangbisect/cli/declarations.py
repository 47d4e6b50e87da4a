"""Every command, with its example and its options."""

from collections.abc import Sequence
from dataclasses import dataclass

from hangbisect.cli import options
from hangbisect.cli.options import Parameter, argument, op_option, option
from hangbisect.ops import catalogue, spec
from hangbisect.readers.shipped import shipped


@dataclass(frozen=True)
class Command:
    name: str
    summary: str
    example: str
    parameters: Sequence[Parameter]


_COMMON = (*options.PROBING, *options.SEARCHING, options.REUSE, *options.BUDGETS, options.OUT, *options.OUTPUT)
_TORCH = (options.CHECK, options.SOAK, options.SLOW_AFTER, options.LAUNCHER, *_COMMON)
_RUN = argument("run", str, "DIR", "A run's folder.")
_SOME_RUN = "hangbisect-runs/20260312-101500-linear"
_TOKENS = spec.Dim("tokens", None, "Rows of each input")


def _op_command(op: spec.Op) -> Command:
    shape = argument("shape", list[str], op.usage, "As 8x64, 8,64, '(8, 64)' or 'torch.Size([8, 64])'.")
    own = map(op_option, catalogue.options_of(op))
    return Command(op.name, op.summary, op.example, (shape, *own, options.ASSUME, *_TORCH))


_SCAN = Command(
    "scan",
    "Run every case of a shape list, a model's header or a ROCm log, and shrink what fails.",
    "z-image-turbo",
    (
        argument(
            "source",
            str,
            "FILE",
            f"A file, a model's folder, or one of {', '.join(shipped())}.",
            autocompletion=options.completing(list(shipped())),
        ),
        option("list", bool, "--list", "Print the cases and run nothing."),
        *(
            op_option(override, with_default=False)
            for override in (spec.DTYPE, _TOKENS, spec.REPEAT, catalogue.WARMUP, spec.INPUTS, spec.BACKWARD)
        ),
        *_TORCH,
    ),
)
_DOCTOR = Command(
    "doctor",
    "Print the machine's facts and climb a ladder of small cases.",
    "--python ~/ComfyUI/venv",
    (options.CHECK, options.LAUNCHER, *options.PROBING, *options.BUDGETS, options.OUT, *options.OUTPUT[:3]),
)
_RUN_COMMAND = Command(
    "run",
    "Search any command over its own dims and choices. Exit 0 passes, and 125 is untestable.",
    "--dim m=8..1024 --choice dtype=fp16,fp32 -- bench.py {m} {dtype}",
    (
        argument("command", list[str], "COMMAND", "After --. No shell. A .py file runs under --python."),
        option("dims", list[str], "--dim", "A size to shrink, and its floor if not 1.", "NAME=[FLOOR..]START"),
        option("choices", list[str], "--choice", "A choice, which starts at its first value.", "NAME=A,B"),
        options.CONTROL,
        options.ASSUME,
        options.SLOW_AFTER,
        options.LAUNCHER,
        *_COMMON,
    ),
)
_OF_A_PROGRAM = (
    argument("program", list[str], "PROGRAM", "After --, the program and its arguments."),
    *options.TRACING,
    options.SOAK_REPLAY,
    options.ASSUME,
    options.LAUNCHER,
    *_COMMON,
)
_TRACE = Command(
    "trace",
    "Say where an unmodified program hangs or goes wrong, and shrink the op that is to blame.",
    "-- python main.py --listen",
    _OF_A_PROGRAM,
)
_FIX = Command(
    "fix",
    "Get a program running again: trace it, work around what fails, and run it again. Exit 0: it works.",
    "-- python app.py",
    (*_OF_A_PROGRAM, options.MAX_RUNS),
)
_ATTACH = Command(
    "attach",
    "Say what is stuck in running processes, and leave them running. Exit 1: something is stuck.",
    "4120",
    (
        argument(
            "pids", list[str] | None, "PID", "Default: all of yours that have loaded torch, HIP or CUDA."
        ).replace(default=None),
        option("job", str, "--job", "Look at this Slurm job, on all its nodes.", "SLURM_ID"),
        option("launchers", list[str], "--launcher", "One for each machine, such as 'ssh node1'.", "PREFIX"),
        option(
            "python", str, "--python", "Any Python from 3.8 on those machines. Default: ours, or python3.", "PATH"
        ),
        option("timeout", float, "--timeout", "Seconds to look for. Default: 10.", "S"),
        option("startup_timeout", float, "--startup-timeout", "Seconds for a machine to answer. Default: 40.", "S"),
        options.OUT,
        *options.OUTPUT[:3],
    ),
)
_WATCH = Command(
    "watch",
    "Run a program at full speed, and diagnose it when it sticks. It exits with the program's status.",
    "--kill --timeout 600 -- torchrun --nproc-per-node 8 train.py",
    (
        argument("program", list[str], "PROGRAM", "After --, the program and its arguments."),
        option("timeout", float, "--timeout", "Seconds for which it has to be stuck. Default: 120.", "S"),
        option("kill", bool, "--kill", "End a stuck program, and exit with 1."),
        options.OUT,
        *options.OUTPUT[:3],
    ),
)
_VERSIONS = Command(
    "versions",
    "Run one case, list or program in several environments, oldest first, and shrink in the first that fails.",
    "--python rocm6.2/bin/python --python rocm6.4/bin/python -- linear 3840x2560",
    (
        argument(
            "command", list[str], "COMMAND", "After --, a case's command, scan, run or trace, with its options."
        ),
        option("pythons", list[str], "--python", "An environment: an interpreter or a venv.", "PATH"),
        option(
            "hosts", list[str], "--launcher", "An environment: a container or a host, such as 'ssh box'.", "PREFIX"
        ),
        option("all", bool, "--all", "Test every environment. Otherwise more than four are bisected."),
        options.OUT,
        *options.OUTPUT,
    ),
)
_RESUME = Command(
    "resume",
    "Go on with a run, after a reboot, a wedge or Ctrl-C. No finished probe runs again.",
    _SOME_RUN,
    (
        _RUN,
        option("retry_last", bool, "--retry-last", "The reboot had another cause: run the last probe again."),
        *options.BUDGETS,
        options.MAX_RUNS,
        *options.OUTPUT,
    ),
)
_REPORT = Command(
    "report",
    "Write and print a run's bug report again. It needs no GPU.",
    f"{_SOME_RUN} --format pytorch --plot",
    (_RUN, *options.OUTPUT),
)

# These can follow the `--` of `versions`.
COMPARABLE = (*map(_op_command, catalogue.COMMANDS), _SCAN, _DOCTOR, _RUN_COMMAND, _TRACE)
ALL = (_FIX, _ATTACH, _WATCH, *COMPARABLE, _VERSIONS, _RESUME, _REPORT)
