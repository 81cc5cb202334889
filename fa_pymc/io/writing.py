"""Writing a file so that a failure or Ctrl-C leaves the old one, or none."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


def check_writable(path: str | os.PathLike[str]) -> Path:
    target = Path(path).resolve()
    if target.is_dir() or not target.parent.is_dir():
        raise ValueError(f"Cannot write {path}: give a file name in a folder that exists.")
    return target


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
