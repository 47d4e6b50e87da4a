"""Reads cases from a model's weights: one file, or a folder of shards or of a pipeline's parts."""

import itertools
import re
from dataclasses import replace
from pathlib import Path

from hangbisect.model.errors import UsageError
from hangbisect.readers import gguf, safetensors
from hangbisect.readers.reader_types import Wanted
from hangbisect.readers.shape_list import ShapeList

_READERS = {".safetensors": safetensors.tensors, ".gguf": gguf.tensors}
# Most of these are pickles, and opening one runs its code.
_UNREAD = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".onnx", ".h5", ".msgpack")
SUFFIXES = (*_READERS, *_UNREAD)
_INSTEAD = "give a .safetensors or .gguf file, or the output of print(model)"
_DEEPEST = 4  # a pipeline's part in Hugging Face's cache: snapshots/HASH/unet/FILE
_MOST_FILES = 20_000
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})")
_MOST_NAMED = 5


def read_file(path: Path) -> ShapeList:
    if path.suffix.lower() in _UNREAD and path.exists():
        raise UsageError(f"a {path.suffix} file is not read: {_INSTEAD}")
    shapes = ShapeList(unit="tensor")
    _add(shapes, path, "")
    if shard := _SHARD.search(path.name):
        shapes.file_notes.append(f"This is one of {int(shard[2])} shards: give its folder to read them all.")
    return shapes


def read_folder(folder: Path) -> ShapeList:
    files = _files(folder)
    weights = [file for file in files if file.suffix.lower() in _READERS]
    if not weights:
        raise UsageError(f"the folder has no weights that can be read: {_INSTEAD}")
    shapes = ShapeList(unit="tensor")
    for file in weights:
        try:
            _add(shapes, folder / file, f"{file.parent.name}/" if file.parent.name else "")
        except (UsageError, OSError) as error:
            raise UsageError(f"{file}: {getattr(error, 'strerror', error)}") from None
    # A file in another format is taken for a copy if its folder also has weights that were read.
    unread = [file for file in files if file.suffix.lower() in _UNREAD]
    unread = [file for file in unread if file.parent not in {weight.parent for weight in weights}]
    for paths, label in ((unread, "Not read, being in another format"), (_missing(weights), "Missing shards")):
        if paths:
            more = f" and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
            shapes.file_notes.append(f"{label}: {', '.join(map(str, paths[:_MOST_NAMED]))}{more}.")
    return shapes


def _add(shapes: ShapeList, path: Path, prefix: str) -> None:
    for name, reading in _READERS.get(path.suffix.lower(), safetensors.tensors)(path):
        try:
            named = replace(reading, name=prefix + name) if isinstance(reading, Wanted) else reading
            shapes.add((prefix + name)[:80], named)
        except UsageError as error:
            raise UsageError(f"tensor {name!a:.80}: {error}") from None


def _files(folder: Path) -> list[Path]:
    """Return the folder's files as relative paths, except the hidden ones."""
    levels = (folder.glob("/".join(["[!.]*"] * depth)) for depth in range(1, _DEEPEST + 1))
    found = list(itertools.islice(itertools.chain.from_iterable(levels), _MOST_FILES + 1))
    if len(found) > _MOST_FILES:
        raise UsageError(f"over the limit of {_MOST_FILES} files in a model's folder")
    return sorted(path.relative_to(folder) for path in found if not path.is_dir())


def _missing(files: list[Path]) -> list[Path]:
    shards = ((file, _SHARD.search(file.name)) for file in files)
    sets = {(file.with_name(_SHARD.sub(r"-*-of-\2", file.name)), int(shard[2])) for file, shard in shards if shard}
    numbered = (p.with_name(p.name.replace("-*-", f"-{n:05}-")) for p, count in sets for n in range(1, count + 1))
    return sorted(set(itertools.islice(numbered, _MOST_FILES)) - set(files))
