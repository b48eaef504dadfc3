"""What holds a user's images is no more readable than the files that they came from."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

GROUP, OTHERS = stat.S_IRWXG, stat.S_IRWXO


def shut_out(files: Iterable[Path], destination: Path) -> int:
    """The permission bits of those who cannot read all the files, because of a file's own mode or a folder's.

    Folders that the destination lies in too are passed over, since they guard both alike.
    """
    if os.name != "posix":
        return 0
    files = {path.resolve() for path in files}
    destination = destination.resolve()
    folders = {folder for parent in {path.parent for path in files} for folder in (parent, *parent.parents)}
    existing = next(path for path in (destination, *destination.parents) if path.exists()).stat()
    new_group = existing.st_gid if existing.st_mode & stat.S_ISGID else os.getegid()
    bits = 0
    for path in files | (folders - {destination, *destination.parents}):
        status = path.stat()
        group, others = (stat.S_IRGRP, stat.S_IROTH) if path in files else (stat.S_IXGRP, stat.S_IXOTH)
        bits |= 0 if status.st_mode & others else OTHERS
        bits |= 0 if status.st_mode & (group if status.st_gid == new_group else others) else GROUP
    return bits


@contextmanager
def as_private_as(files: Iterable[Path], destination: Path) -> Iterator[int]:
    """Within this, new files and folders are closed to whoever cannot read the files. It gives their bits."""
    bits = shut_out(files, destination)
    if not bits:  # all threads share the umask, so it is left alone where it can be
        yield bits
        return
    usual = os.umask(0o077)
    os.umask(usual | bits)
    try:
        yield bits
    finally:
        os.umask(usual)


def restrict(paths: Iterable[Path], bits: int) -> None:
    """Take those permission bits from the files that exist and have them."""
    for path in paths:
        if path.exists() and path.stat().st_mode & bits:
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~bits)
