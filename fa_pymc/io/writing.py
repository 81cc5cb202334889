"""Writing files so that nothing of the user's is lost.

A failure or Ctrl-C leaves the old file, or none. A table or page carries a checksum, by which a
later run tells its own output, which it may replace, from a file that someone has edited since.
"""

import hashlib
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

PAGE = "page"  # the kind of a report in HTML
# A checksum follows this label, in a comment. CSV has no comments, so there it follows the last
# significant digit of a number, as further decimals.
CHECKSUM_LABEL = "fa_pymc checksum "
DECIMALS_BEFORE_CHECKSUM = 20
BLANK_CHECKSUM = "0" * 10
CHECKSUM_COMMENT = CHECKSUM_LABEL + BLANK_CHECKSUM
LEAST_WITH_CHECKSUM = 1e-3  # a smaller number may have significant digits where the checksum goes
_CHECKSUM = re.compile(
    rf"(?:{CHECKSUM_LABEL}|\.\d{{{DECIMALS_BEFORE_CHECKSUM}}})(\d{{{len(BLANK_CHECKSUM)}}})".encode()
)


def write_with_checksum(path: Path, content: bytes, kind: str) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(with_checksum(content, kind))


def make_room_for_checksum(rows: list[list[Any]]) -> None:
    """Give the last number more decimals than a float has, which leaves its value as it is."""
    for row in reversed(rows):
        for j, cell in reversed(list(enumerate(row))):
            if isinstance(cell, float) and LEAST_WITH_CHECKSUM <= abs(cell) < float("inf"):
                row[j] = Decimal(f"{cell:.{DECIMALS_BEFORE_CHECKSUM}f}{BLANK_CHECKSUM}")
                return


def with_checksum(content: bytes, kind: str) -> bytes:
    """The content with its last place for a checksum filled in. `kind` says what the file holds."""
    *_, place = None, *_CHECKSUM.finditer(content)
    if place is None:
        return content
    before, after = content[: place.start(1)], content[place.end(1) :]
    digest = int.from_bytes(hashlib.sha256(kind.encode() + before + after).digest())
    return before + str(digest)[-len(BLANK_CHECKSUM) :].encode() + after


def is_as_written(path: Path, kind: str) -> bool:
    """Whether this package wrote the file as one of that `kind`, and nothing has changed since."""
    content = path.read_bytes()
    return bool(_CHECKSUM.search(content)) and with_checksum(content, kind) == content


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
