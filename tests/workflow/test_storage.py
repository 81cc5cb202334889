import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import fa_pymc as fa
from fa_pymc.io import netcdf
from fa_pymc.workflow import storage
from tests.helpers import BIFACTOR, HS, with_gaps

SAVED = Path(__file__).parents[1] / "reference"
TARGET = fa.Rotation("target", target=np.where(np.kron(np.eye(3), np.ones((3, 1))), np.nan, 0))


@pytest.mark.parametrize(
    "data, k, options",
    [
        (HS.rename(columns={"x1": "<b>é/$x$"}), 3, {"rotation": TARGET}),
        (with_gaps(HS, 0.05), 2, {"priors": fa.Priors(0.5), "rotation": None}),
        (HS, 3, {"pattern": BIFACTOR}),
        (HS.head(7), 1, {"min_uniqueness": 0.01}),
        (fa.Moments.from_covariance(HS.corr(), 301), 0, {}),
    ],
)
def test_fits_round_trip(tmp_path, data, k, options):
    fit = fa.fit(data, k, **options)
    fa.save(fit, tmp_path / "fit.nc")
    loaded = fa.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.loadings, fit.loadings)
    assert loaded.summary() == fit.summary()
    assert str(loaded.standard_errors()) == str(fit.standard_errors())
    assert str(fa.identify(loaded)) == str(fa.identify(fit))


def test_posteriors_round_trip_over_their_own_file(tmp_path, hs_posterior):
    fa.save(hs_posterior, path := tmp_path / "posterior.nc")
    fa.save(fa.load(path), path)
    assert fa.load(path).identical(hs_posterior)


def test_format_1_still_opens():
    fit, posterior = (fa.load(SAVED / f"format_1_{kind}.nc") for kind in ("fit", "posterior"))
    rows = HS.mask(np.eye(301, 9, dtype=bool))
    assert_allclose(fit.loadings, fa.fit(rows, 3, rotation="oblimin").loadings, atol=1e-5)
    assert_allclose(
        fa.log_likelihood(fit.parameters, fit.moments), fa.log_likelihood(fit.parameters, rows)
    )
    assert posterior.posterior["loadings"].shape == (2, 20, 6, 2)
    for result in (fit, posterior):
        assert fa.identify(result).n_structural == 0
        assert fa.plots.intervals(fa.rotate(result, "promax")).viz["plot"].size > 1
    plt.close("all")


def test_format_1_patterns_still_open():
    fit, posterior = (fa.load(SAVED / f"format_1_pattern_{k}.nc") for k in ("fit", "posterior"))
    rows, pattern = HS.mask(np.eye(301, 9, dtype=bool)), fit.loadings.to_numpy() != 0
    again = fa.fit(rows, pattern)
    assert pattern.sum() == 15
    assert_allclose(fit.loadings, again.loadings, atol=1e-4)
    assert_allclose(fit.table()["se"], again.table(robust=False)["se"], rtol=1e-3)
    assert "normal" in fit.standard_errors().method
    loadings, psi = (posterior.posterior[name].to_numpy() for name in ("loadings", "uniquenesses"))
    sigma = loadings @ loadings.mT + psi[..., None] * np.eye(9)
    assert_allclose(fa.covariance_draws(posterior), sigma)
    assert not loadings[..., ~pattern].any()


def figures_of(result):
    if isinstance(result, fa.Fit):
        errors = result.standard_errors().loadings
        parts = [result.loadings, result.uniquenesses, errors, result.indices.chi_square_scaled]
    else:
        parts = [fa.covariance_draws(result).mean(["chain", "draw"]), fa.reliability(result).omega]
    return np.concatenate([np.ravel(part) for part in parts])


@pytest.mark.parametrize("name", ["exploratory", "groups", "ordinal", "student", "posterior"])
@pytest.mark.parametrize("version", [2, 3])
def test_each_format_opens_whole(version, name):
    held = json.loads((SAVED / f"format_{version}.json").read_text())[name]
    loaded = fa.load(SAVED / f"format_{version}_{name}.nc")
    assert_allclose(figures_of(loaded), held, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("name", ["fit", "ordinal", "posterior"])
def test_format_2_keeps_the_meaning_that_its_text_had(name, tmp_path):
    held = json.loads((SAVED / "format_2_syntax.json").read_text())[name]
    loaded = fa.load(SAVED / f"format_2_syntax_{name}.nc")
    fa.save(loaded, tmp_path / "again.nc")
    for result in (loaded, fa.load(tmp_path / "again.nc")):
        assert_allclose(figures_of(result), held, rtol=1e-6, atol=1e-9)


def test_a_model_of_format_2_can_be_fitted_again():
    loaded = fa.load(SAVED / "format_2_syntax_ordinal.nc")
    assert_allclose(fa.fit(HS.median() < HS, loaded.model).uniquenesses["x1"], 0.8)


def test_bad_files(tmp_path, hs_fit):
    fa.save(hs_fit, path := tmp_path / "fit.nc")
    whole = path.read_bytes()
    where = whole.index(hs_fit.points.take(0).uniquenesses.tobytes())
    for damaged in (
        whole[: len(whole) // 2],
        b"",
        b"text",
        whole[:where] + b"\1\2\3" + whole[where + 3 :],
    ):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            fa.load(path)


def test_a_later_format_asks_for_an_upgrade(tmp_path, hs_fit, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT", 99)
        fa.save(hs_fit, path := tmp_path / "fit.nc")
    with pytest.raises(ValueError, match="format version 99"):
        fa.load(path)


def test_a_new_file_does_not_pass_as_an_old_one(tmp_path, hs_fit):
    fa.save(hs_fit, path := tmp_path / "fit.nc")
    tree = xr.load_datatree(path)
    del tree.attrs[netcdf.MARKER]
    tree.to_netcdf(path)
    with pytest.raises(ValueError, match="digest is missing"):
        fa.load(path)


def test_an_interrupted_save_leaves_the_old_file(tmp_path, hs_fit, monkeypatch):
    def interrupted(path, content):
        path.write_text("half")
        raise KeyboardInterrupt

    (path := tmp_path / "fit.nc").write_text("old")
    monkeypatch.setattr(Path, "write_bytes", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fa.save(hs_fit, path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("fit.nc", "old")]
