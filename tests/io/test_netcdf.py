import os

import numpy as np
import pytest
import xarray as xr

from fa_pymc.io.netcdf import DIGEST_LENGTH, MARKER, read_tree, write_sealed

TREE = xr.DataTree.from_dict({"part": xr.Dataset({"x": ("i", np.arange(5.0))}, {"i": [*"abcde"]})})
SEAL_LENGTH = len(MARKER) + DIGEST_LENGTH


@pytest.fixture
def path(tmp_path):
    write_sealed(TREE, tmp_path / "tree.nc")
    return tmp_path / "tree.nc"


def test_a_sealed_file_is_plain_netcdf(path):
    assert xr.load_datatree(path)["part"].identical(TREE["part"])
    tree, is_sealed = read_tree(path)
    assert is_sealed
    assert tree.identical(TREE)


def test_damage_anywhere_is_found_before_parsing(path, monkeypatch):
    whole = path.read_bytes()
    inner = whole.index(MARKER.encode())
    places = [
        *range(0, len(whole), 37),
        *range(inner, inner + len(MARKER)),
        *range(len(whole) - SEAL_LENGTH, len(whole)),
    ]
    flipped = [whole[:i] + bytes([whole[i] ^ 1 << i % 8]) + whole[i + 1 :] for i in places]
    resized = [whole[:-1], whole[:-DIGEST_LENGTH], whole[:-SEAL_LENGTH], whole + b"\n"]
    monkeypatch.setattr(xr, "load_datatree", lambda *_, **__: pytest.fail("parsed"))
    for damaged in flipped + resized:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="changed after it was saved"):
            read_tree(path)


def test_read_only_and_special_files_are_never_replaced(path):
    path.chmod(0o444)
    with pytest.raises(ValueError, match="read-only"):
        write_sealed(TREE, path)
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(ValueError, match="pipe or socket"):
        write_sealed(TREE, pipe)
    assert pipe.is_fifo()
