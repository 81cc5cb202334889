"""netCDF files that are checked whole before they are parsed.

HDF5 can hang on a damaged file, and its own checksums leave out names and attributes. So a file
ends in a seal: `MARKER`, then the SHA-256 digest, in hexadecimal, of every byte before the digest.
netCDF readers ignore bytes past the end of the data. `MARKER` is also the name of a root attribute,
so a file whose seal is damaged or cut off is still known to need one.
"""

import hashlib
import io
import os
from pathlib import Path

import xarray as xr

from fa_pymc.io.writing import replacing

MARKER = "fa_pymc_sealed_with_sha256"
DIGEST_LENGTH = 64
HDF5_SIGNATURE = b"\x89HDF"


def write_sealed(tree: xr.DataTree, path: str | os.PathLike[str]) -> None:
    """Write the tree and its seal. The file is replaced whole or not at all."""
    marked = tree.copy()
    marked.attrs = tree.attrs | {MARKER: "The file ends in the digest of all its earlier bytes."}
    # HDF5 crashes the interpreter after a failed write, so it writes to memory only.
    buffer = io.BytesIO()
    marked.to_netcdf(buffer, engine="h5netcdf")
    buffer.seek(0, os.SEEK_END)
    buffer.write(MARKER.encode())
    buffer.write(_digest(buffer.getbuffer()))
    with replacing(path) as scratch:
        scratch.write_bytes(buffer.getbuffer())


def read_tree(path: str | os.PathLike[str]) -> tuple[xr.DataTree, bool]:
    """The file's tree, in memory, and whether it was sealed. A broken seal is a ValueError."""
    content = Path(path).read_bytes()
    is_sealed = MARKER.encode() in content
    if is_sealed and not _matches_its_digest(content):
        raise ValueError(f"{path} is damaged, or was changed after it was saved; use another copy.")
    try:
        tree = xr.load_datatree(io.BytesIO(content), engine="h5netcdf")
    except Exception as error:  # HDF5 reports damage through many exception types
        raise ValueError(f"{path} is damaged or is not a netCDF file; use another copy.") from error
    tree.attrs.pop(MARKER, None)
    for node in tree.subtree:
        for variable in node.variables.values():
            variable.encoding.clear()
    return tree, is_sealed


def is_as_saved(path: Path) -> bool:
    """Whether this package saved the file, and no change to it shows. It is not parsed."""
    content = path.read_bytes()
    if MARKER.encode() in content:
        return _matches_its_digest(content)
    return content.startswith(HDF5_SIGNATURE) and b"fa_pymc_format" in content


def _matches_its_digest(content: bytes) -> bool:
    return _digest(memoryview(content)[:-DIGEST_LENGTH]) == content[-DIGEST_LENGTH:]


def _digest(content: memoryview) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
