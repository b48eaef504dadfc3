"""Files that are packed whole with gzip, where reaching a slice means unpacking all that is before it."""

import gzip
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from io import BufferedIOBase
from pathlib import Path


def is_packed(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def stream(path: Path) -> BufferedIOBase:
    """A file's contents, unpacked as far as they are read."""
    return gzip.open(path) if is_packed(path) else path.open("rb")


def unpacking_once(path: Path) -> Callable[[], BufferedIOBase]:
    """A function that opens a file's contents for random access, to one reader at a time.

    A packed file is unpacked at the first call, into a nameless temporary file that lasts as long as the function.
    """
    unpacked: list[int] = []  # its descriptor, once there is one
    cleanup = ExitStack()

    def contents() -> BufferedIOBase:
        if not unpacked and not is_packed(path):
            return path.open("rb")
        if not unpacked:
            with gzip.open(path) as source, tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(source, copy)
                unpacked.append(os.dup(copy.fileno()))
                cleanup.callback(os.close, unpacked[0])
        os.lseek(unpacked[0], 0, os.SEEK_SET)
        return os.fdopen(os.dup(unpacked[0]), "rb")

    weakref.finalize(contents, cleanup.close)
    return contents
