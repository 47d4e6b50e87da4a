"""What a program may rely on in a release, one fact a line: the API, the options, the JSON keys and the exit codes.

For a release: `PYTHONPATH=CHECKOUT python tests/public_surface.py > tests/data/release-VERSION/surface.txt`.
"""

import inspect
import itertools
import re
import sys
from pathlib import Path
from unittest import mock

import msgspec
import typer

import hangbisect
import hangbisect.cli

STATUSES = ("finished", "running", "budget", "untestable", "wedged", "interrupted")
VERDICTS = ("pass", "hang", "crash", "error", "wrong", "slow", "oom", "unsupported", None)


def api():
    manual = (Path(hangbisect.__file__).parent.parent / "docs/api.md").read_text()
    for name in hangbisect.__all__:
        value = getattr(hangbisect, name)
        yield f"api {name}"
        if not (inspect.isclass(value) and issubclass(value, BaseException)):
            yield from (f"api {name} {fact}" for fact in signature(value))
        for attribute, _ in inspect.getmembers(value, lambda member: isinstance(member, property)):
            if re.search(rf"[`.]{attribute}\b", manual):
                yield f"api {name} has {attribute}"


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    yield f"requires ({', '.join(required)})"
    for position, parameter in enumerate(parameters):
        yield f"takes {parameter.name}"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"takes {parameter.name} at {position}"


def options():
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as call, mock.patch.object(sys, "argv", ["x"]):
        hangbisect.cli.main()
    root = typer.main.get_command(call.call_args.args[0])
    for name, command in {"hangbisect": root, **root.commands}.items():
        yield f"command {name}"
        for parameter in command.params:
            kind = "alone" if getattr(parameter, "is_flag", False) else "VALUE"
            spellings = (*parameter.opts, *parameter.secondary_opts)
            yield from (f"option {name} {spelling} {kind}" for spelling in spellings if spelling.startswith("-"))


def json_keys(kind, path, outer=()):
    """Yield the path of every key. A type that is nested in itself, or a comparison's result, is not followed."""
    if isinstance(kind, msgspec.inspect.StructType | msgspec.inspect.DataclassType):
        if kind.cls not in outer:
            for field in kind.fields:
                yield f"{path}.{field.encode_name}"
                yield from json_keys(field.type, f"{path}.{field.encode_name}", (*outer, kind.cls))
    elif isinstance(kind, msgspec.inspect.UnionType):
        for member in kind.types:
            yield from json_keys(member, path, outer)
    elif hasattr(kind, "item_type"):
        yield from json_keys(kind.item_type, f"{path}[]", outer)


def results():
    yield from json_keys(msgspec.inspect.type_info(hangbisect.Result), "key result")
    yield from json_keys(msgspec.inspect.type_info(hangbisect.Comparison), "key comparison", (hangbisect.Result,))
    case = msgspec.to_builtins(hangbisect.make_case("linear", "8x4"))
    for status, verdict in itertools.product(STATUSES, VERDICTS):
        fields = {"run": "out", "status": status, "cases": [{"name": "a", "case": case, "verdict": verdict}]}
        one = msgspec.convert(fields, hangbisect.Result)
        both = hangbisect.Comparison(run="out", status=status, targets=(hangbisect.Target("a", one),))
        for name, result in {"result": one, "comparison": both}.items():
            printed = msgspec.json.decode(hangbisect.to_json(result))
            yield from (f"key {name}.{key}" for key in printed)
            yield f"exit {name} {status} {verdict}: {result.exit_code}"
    if hasattr(hangbisect, "Fix"):
        for status, works in itertools.product(STATUSES, (True, False)):
            result = hangbisect.Result(run="out", status=status, fix=hangbisect.Fix(works, None, 1, ()))
            yield f"exit fix {status} works={works}: {result.exit_code}"


def surface():
    return {*api(), *options(), *results()}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
