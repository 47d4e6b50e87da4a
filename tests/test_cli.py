"""Usage, help and completion."""

import shlex
from pathlib import Path

import pytest
from harness import hangbisect, write

from hangbisect.cli import declarations
from hangbisect.cli.parser import parser


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("linear 3840", "OUTxIN"),
        ("linear 8x4 --dtype int8", "fp32, fp16, bf16"),
        ("linear 8x4 --tokens many", "tokens"),
        ("linear 8x4 --timeout 0", "--timeout"),
        ("linear 8x4 --env NOVALUE", "NAME=VALUE"),
        ("linear 8x4 --device gpu", "--device"),
        ("linear 8x4 --python missing", "no such program"),
        ("linear 8x4 --setup missing.py", "No such file"),
        ("linear 8x4 --setup file", "not valid Python"),
        ("linear 8x4 --out file/run", "cannot make"),
        ("linear 8x4 --format html", "rocm or pytorch"),
        ("linear 8x4 --colour", "--colour"),
        ("memcpy 1.5", "size in bytes"),
        ("conv 1x1x1x1 --padding 0", "larger than"),
        ("run --dim n=9..3 -- true {n}", "floor"),
        ("run --dim n=9 -- true", "{n}"),
        ("scan z-image", "z-image-turbo"),
        ("versions --python a -- linear 8x4", "two environments"),
        ("versions --python a --python b -- lineal 8x4", "lineal"),
        ("resume .", "not a run's folder"),
        ("report .", "holds no result"),
    ],
)
def test_bad_usage_is_exit_2_with_the_cause(words, cause):
    write("file", "not python!")
    ran = hangbisect(*words.split())
    assert (ran.code, ran.out) == (2, "") and cause in ran.err and "Traceback" not in ran.err
    assert not Path("hangbisect-runs").exists()


@pytest.mark.parametrize("command", declarations.ALL, ids=lambda command: command.name)
def test_each_command_has_an_example_that_parses(command, capsys):
    app = parser(declarations.ALL, lambda name, values: name)
    assert app([command.name, *shlex.split(command.example)], standalone_mode=False) == command.name
    app([command.name, "--help"], standalone_mode=False)
    shown = capsys.readouterr().out
    assert f"Example: hangbisect {command.name} {command.example}" in shown
    # Each option is in a group, and few are in the first.
    assert shown.partition("Others:\n")[2].count("\n") == 1
    assert shown.partition("Most used:\n")[2].partition("\n\n")[0].count("  --") <= 7


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("li", "linear"),
        ("scan z", "z-image-turbo"),
        ("linear --dt", "--dtype"),
        ("attention --backend fl", "flash"),
    ],
)
def test_completion(typed, offered):
    env = {"COMP_WORDS": f"hangbisect {typed}", "COMP_CWORD": str(len(typed.split()))}
    assert hangbisect(env=env | {"_HANGBISECT_COMPLETE": "complete_bash"}).out.split() == [offered]
