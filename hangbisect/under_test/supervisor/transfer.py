"""Files that cross the connection: those attached to a case go out, and a trace's recording comes back."""

from __future__ import annotations

import contextlib
import os
import shutil

from ..common import protocol
from ..common.reading import listdir


def _stored(home: str, digest: str) -> str:
    return os.path.join(home, f"file-{digest}")


def put_file(home: str, request: protocol.PutFile) -> protocol.Done:
    try:
        with open(_stored(home, request.digest), "ab" if request.offset else "wb") as file:
            file.write(protocol.unpack(request.packed))
    except OSError as error:
        return protocol.Done(f"cannot write in {home}: {error.strerror}")
    return protocol.Done()


def place(home: str, digest: str, path: str) -> None:
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    shutil.copyfile(_stored(home, digest), f"{path}.partial")
    os.replace(f"{path}.partial", path)
    # Python would otherwise reuse the bytecode of an earlier file with the same name, size and second.
    shutil.rmtree(os.path.join(os.path.dirname(path), "__pycache__"), ignore_errors=True)


def list_folder(request: protocol.ListFolder) -> protocol.Files:
    sizes = {}
    for name in listdir(request.path):
        with contextlib.suppress(OSError):
            sizes[name] = os.path.getsize(os.path.join(request.path, name))
    return protocol.Files(sizes)


def get_chunk(request: protocol.GetChunk) -> protocol.Chunk:
    with contextlib.suppress(OSError), open(request.path, "rb") as file:
        file.seek(request.offset)
        return protocol.Chunk(protocol.pack(file.read(request.size)))
    return protocol.Chunk(protocol.pack(b""))


def remove_folder(request: protocol.RemoveFolder) -> protocol.Done:
    shutil.rmtree(request.path, ignore_errors=True)
    return protocol.Done()
