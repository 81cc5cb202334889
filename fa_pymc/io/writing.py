"""Writing a file so that a failure or Ctrl-C leaves the old one, or none."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


def check_writable(path: str | os.PathLike[str]) -> Path:
    """The file that `path` leads to, or a ValueError if it cannot or must not be written."""
    target = Path(path).resolve()
    if target.is_dir() or not target.parent.is_dir():
        raise ValueError(f"Cannot write {path}: give a file name in a folder that exists.")
    if Path(path).exists() and not Path(path).is_file():
        raise ValueError(f"Cannot write {path}: it is a device, pipe or socket. Name a plain file.")
    if target.exists() and _is_read_only(target):
        raise ValueError(f"Cannot write {path}: it is read-only. Choose another name.")
    if _is_read_only(target.parent):
        raise ValueError(f"Cannot write {path}: its folder is read-only. Choose another folder.")
    return target


def _is_read_only(path: Path) -> bool:
    """The mode counts too, since the system lets an administrator write anywhere."""
    anyone_writes = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
    return not os.access(path, os.W_OK) or not path.stat().st_mode & anyone_writes


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A scratch path that takes the place of `path` once the block has finished."""
    target = check_writable(path)
    with TemporaryDirectory(dir=target.parent, prefix=".writing-") as folder:
        scratch = Path(folder, target.name)
        yield scratch
        with scratch.open("rb+") as stream:
            os.fsync(stream)
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)
