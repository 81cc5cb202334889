import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from tests.helpers import HS


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def axes_of(collection):
    collection.viz["figure"].item().canvas.draw()
    return list(collection.viz["plot"].to_numpy())


def test_the_heat_map_shows_the_loadings_and_names_as_typed():
    fit = fa.fit(HS.rename(columns={"x1": r"$\oops$"}), 3)
    [ax] = axes_of(fa.plots.loadings(fit))
    assert_allclose(ax.images[0].get_array(), fit.standardized().loadings)
    assert ax.get_yticklabels()[0].get_text() == r"\$\oops\$"


def bars_of(result):
    """The intervals' ends, (variable, factor, 2)."""
    panels = axes_of(fa.plots.intervals(result))
    return np.stack([np.array(ax.collections[0].get_segments())[..., 0] for ax in panels], axis=1)


def wald_intervals(fit, robust):
    unit = fit.standardized()
    reach = 1.644854 * unit.standard_errors(robust=robust).loadings
    return np.stack([unit.loadings - reach, unit.loadings + reach], axis=-1)


def test_a_fit_has_robust_intervals_and_a_posterior_nearly_those_of_normal_theory(
    hs_fit, hs_posterior
):
    assert_allclose(bars_of(hs_fit), wald_intervals(hs_fit, robust=True), atol=1e-6)
    assert_allclose(bars_of(hs_posterior), wald_intervals(hs_fit, robust=False), atol=0.04)


def test_raw_draws_circle_and_aligned_ones_gather(hs_posterior):
    raw, aligned = (
        ax.collections[0].get_offsets() for ax in axes_of(fa.plots.orbit(hs_posterior, ["x4"]))
    )
    assert np.abs(raw.mean(axis=0)).max() < 0.1 < 0.4 < raw.std(axis=0).min()
    assert aligned.std(axis=0).max() < 0.07


def test_ridge_spectrum_and_profile_share_a_figure(hs_fit, hs_posterior):
    _, axes = plt.subplots(1, 3)
    fa.plots.ridge(hs_posterior, "x7", ax=axes[0])
    fa.plots.spectrum(fa.fit(HS.iloc[:, :4], 2), ax=axes[1])
    axes_of(fa.plots.profile(fa.profile(hs_fit, "x7", steps=6), ax=axes[2]))
    lam, psi = axes[0].collections[-1].get_offsets().T
    assert_allclose(np.mean(lam**2 + psi), 1, atol=0.03)
    assert [line.get_label() for line in axes[1].lines[:2]] == ["rotational (1)", "structural (1)"]
    assert axes[2].lines[0].get_ydata().max() == 0


def test_choosing_k():
    [ax] = axes_of(fa.plots.comparison(fa.compare(HS, [1, 2, 3, 4], loo=False)))
    assert list(ax.lines[-1].get_xdata()) == [3]
    [ax] = axes_of(fa.plots.scree(fa.parallel_analysis(HS)))
    assert_allclose(ax.lines[0].get_ydata().sum(), 9)


def test_the_orbit_says_when_its_rotations_were_not_sampled(hs_posterior):
    raw, _ = axes_of(fa.plots.orbit(hs_posterior))
    assert raw.get_title() == "Rotated at random after sampling"
    assert not raw.lines


def test_a_path_diagram_has_the_standardised_estimates():
    text = "visual =~ x1 + x2 + x3\nverbal =~ x4 + x5 + x6\nspeed =~ x7 + x8 + x9"
    (ax,) = axes_of(fa.plots.path_diagram(fa.fit(HS, text)))
    labels = {label.get_text() for label in ax.texts}
    # lavaan's std.all for visual =~ x1, x1 ~~ x1 and the factors' correlations
    assert {*HS, "visual", "verbal", "speed", "0.77", "0.40", "0.46", "0.47", "0.28"} <= labels
