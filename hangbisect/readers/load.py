"""Finding a list by its path or name, and choosing its reader."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hangbisect.model.case import Case, Change, changed
from hangbisect.model.errors import UsageError
from hangbisect.model.settings import Entry
from hangbisect.ops import spec
from hangbisect.ops.catalogue import WARMUP, pick
from hangbisect.ops.shapes import parse_size
from hangbisect.readers import model_folder, text_file, toml_list
from hangbisect.readers.shape_list import ShapeList
from hangbisect.readers.shipped import shipped

_CHOICES = {choice.name: choice for choice in (spec.DTYPE, spec.INPUTS, spec.BACKWARD)}


def load(source: str, overrides: Mapping[str, Any]) -> ShapeList:
    """Read the cases of a file, a folder or a shipped list.

    `overrides` (dtype, inputs, backward, tokens, repeat, warmup) replace what each case says.
    """
    path = Path(source)
    try:
        if not path.exists() or path.is_dir():
            path = shipped().get(source.removesuffix(".toml"), path)
        shapes = _read(path)
    except FileNotFoundError:
        raise UsageError(f"{source}: no such file, and not one of {', '.join(shipped())}") from None
    except OSError as error:
        raise UsageError(f"{source}: {error.strerror}") from None
    except UsageError as error:
        raise UsageError(f"{source}: {error}") from None
    if not shapes.entries:
        raise UsageError(" ".join([f"{source} has no case in it.", *shapes.skip_notes()]))
    given = {name: str(value) for name, value in overrides.items() if value is not None}
    choices = {name: pick(choice, given[name]) for name, choice in _CHOICES.items() if name in given}
    sizes: dict[str, int] = {name: parse_size(given[name]) for name in ("tokens", "repeat") if name in given}
    params = {WARMUP.name: WARMUP.parse(given[WARMUP.name])} if WARMUP.name in given else {}
    if given:
        change = Change({}, choices)
        shapes.entries = [Entry(e.name, _with(changed(e.case, change), sizes, params)) for e in shapes.entries]
    return shapes


def _read(path: Path) -> ShapeList:
    suffix = path.suffix.lower()
    if path.is_dir():
        return model_folder.read_folder(path)
    if path.name.endswith(("model_index.json", ".safetensors.index.json")) and path.exists():
        return model_folder.read_folder(path.parent)
    if suffix in model_folder.SUFFIXES:
        return model_folder.read_file(path)
    return toml_list.read(path) if suffix == ".toml" else text_file.read(path)


def _with(case: Case, sizes: Mapping[str, int], params: Mapping[str, int]) -> Case:
    if case.steps:
        return replace(case, steps=tuple(_with(step, sizes, params) for step in case.steps))
    own = {dim: size for dim, size in sizes.items() if dim in (*case.dims, "repeat")}
    return replace(case, dims=case.dims | own, params={**case.params, **params})
