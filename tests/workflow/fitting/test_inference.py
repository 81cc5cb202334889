"""Standard errors, indices and scores."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from tests.helpers import (
    BFI,
    BOUNDARY,
    HS,
    R,
    numeric_jacobian,
    permutation_to,
    published,
    second_factor_on,
    with_gaps,
)

DATA = {"hs": (HS, 3), "bfi": (BFI.dropna(), 5), "fiml": (BFI, 5)}


@pytest.mark.parametrize("case", R["errors"])
def test_errors_and_indices_match_lavaan(case):
    data, rotation = case.split("_")
    fit, lavaan = fa.fit(*DATA[data], rotation=rotation), R["errors"][case]
    order, errors = (
        np.abs(permutation_to(fit.loadings, lavaan["loadings"])),
        fit.standard_errors(robust=False),
    )
    unit = fit.standardized().standard_errors(robust=False)
    assert_allclose(errors.loadings @ order, lavaan["loadings_se"], rtol=0.02)
    assert_allclose(
        order.T @ errors.factor_correlation.to_numpy() @ order, lavaan["phi_se"], 0.02, 1e-6
    )
    assert_allclose(errors.uniquenesses, lavaan["uniquenesses_se"], rtol=0.02)
    assert_allclose(unit.loadings @ order, lavaan["std_loadings_se"], rtol=0.02)
    assert_allclose(unit.uniquenesses, lavaan["std_uniquenesses_se"], rtol=0.02)
    names = {"chisq": "chi_square", "pvalue": "p_value"}
    for key, value in lavaan["fit"].items():
        ours = (
            fit.log_likelihood
            if key == "logl"
            else getattr(fit.indices, names.get(key, key.replace(".ci.", "_")))
        )
        assert_allclose(ours, value, rtol=1e-5, atol=1e-9, err_msg=key)


@pytest.mark.parametrize("rotation", [None, "varimax", "oblimin", "promax", "geomin"])
def test_errors_are_those_of_refitting_a_perturbed_covariance(rotation):
    """The delta method through the whole estimator, with the Wishart covariance of S."""
    sigma = fa.fit(HS.iloc[:, :6], 2).covariance.to_numpy()

    def refit(S):
        return fa.fit(
            fa.Moments.from_covariance((S + S.T) / 2, 301), 2, rotation=rotation, n_starts=1
        )

    def estimates(S):
        fit = refit(S)
        return np.r_[
            np.ravel(fit.loadings),
            np.ravel(fit.standardized().loadings),
            fit.factor_correlation.iloc[0, 1],
        ]

    slopes = numeric_jacobian(estimates, sigma, 1e-4)
    expected = np.sqrt(np.diag(slopes.T @ np.kron(sigma, sigma) @ slopes) * 2 / 301)
    errors = refit(sigma).standard_errors()
    ours = np.r_[
        np.ravel(errors.loadings),
        np.ravel(errors.standardized().loadings),
        errors.factor_correlation.iloc[0, 1],
    ]
    assert_allclose(ours, expected, rtol=1e-3)


@pytest.mark.parametrize(
    "data, k, withheld, reason",
    [
        (fa.Moments.from_covariance(BOUNDARY, 100), 1, [0], "lower bound"),
        (
            fa.Moments.from_covariance(second_factor_on(2).covariance, 800),
            2,
            [0, 1],
            "not identified",
        ),
        (second_factor_on(2).simulate(800), 2, [0, 1], "not identified"),
    ],
)
def test_invalid_errors_are_withheld(data, k, withheld, reason):
    errors = fa.fit(data, k).standard_errors()
    assert list(errors.uniquenesses.index[errors.uniquenesses.isna()]) == withheld
    assert errors.loadings.loc[withheld].isna().all(axis=None)
    assert errors.uniquenesses.dropna().between(0.01, 0.2).all()
    assert reason in str(errors)


def test_wald_intervals(hs_fit):
    table = hs_fit.standard_errors().intervals(0.9)
    assert len(table) == 36
    assert_allclose(table["upper"] - table["estimate"], 1.644854 * table["se"], rtol=1e-6)
    assert_allclose(table["estimate"].iloc[:27], np.ravel(hs_fit.loadings))


def test_published_chi_squares():
    harman = [fa.fit(fa.datasets.harman74(), k).indices.chi_square_bartlett for k in range(1, 6)]
    ability = [fa.fit(published("ability"), k).indices.chi_square_bartlett for k in (1, 2)]
    assert_allclose(
        harman + ability, [622.91, 420.24, 295.59, 226.68, 186.82, 75.18, 6.11], atol=0.005
    )


def test_adequacy_and_residuals(hs_fit):
    assert_allclose(
        [hs_fit.indices.kmo, hs_fit.indices.sphericity_chi_square], list(R["adequacy"].values())
    )
    assert_allclose(hs_fit.residuals, HS.corr() - hs_fit.standardized().covariance, atol=1e-9)
    assert "Chi-square 22.90 on 12 df" in repr(hs_fit.summary())
    assert "RMSEA's 95% interval" in hs_fit.summary() and "90%" in str(hs_fit.indices)


@pytest.mark.parametrize("method", ["regression", "bartlett"])
def test_scores_match_factanal_by_name_and_index(hs_fit, method):
    rows = HS.head(6).assign(note="text").iloc[:, ::-1].set_axis(list("abcdef"))
    scores = hs_fit.factor_scores(rows, method)
    assert list(scores.index) == list("abcdef")
    # factanal standardises with divisor n − 1.
    assert_allclose(scores * np.sqrt(300 / 301), R["scores"][method], atol=1e-5)
    with pytest.raises(ValueError, match="lacks x4"):
        hs_fit.factor_scores(rows.drop(columns="x4"))


def test_scores_with_missing_cells(hs_fit):
    fit, rows = fa.rotate(hs_fit, "oblimin"), with_gaps(HS.head(8), 0.3)
    loadings, psi = fit.loadings.to_numpy(), fit.uniquenesses.to_numpy()
    regression, bartlett = (
        fit.factor_scores(rows, m).to_numpy() for m in ("regression", "bartlett")
    )
    for i, seen in enumerate(~np.isnan(rows)):
        gap = (rows[i] - fit.mean.to_numpy())[seen]
        pull = np.linalg.solve(fit.covariance.to_numpy()[np.ix_(seen, seen)], gap)
        weights = psi[seen] ** -0.5
        assert_allclose(regression[i], fit.factor_correlation @ loadings[seen].T @ pull)
        assert_allclose(
            bartlett[i], np.linalg.lstsq(loadings[seen] * weights[:, None], gap * weights)[0], 1e-6
        )
    assert (
        fit.factor_scores(pd.DataFrame({"x1": [4.0]}, columns=HS.columns), "bartlett")
        .isna()
        .all(axis=None)
    )


def test_pairs_never_observed_together_are_left_out_of_the_test():
    def statistics(rows):
        rows[:300, :4] = rows[300:, 8:] = np.nan
        fit = fa.fit(rows, 1, n_starts=1)
        assert fit.residuals.isna().sum().sum() == 32
        return fit.indices.chi_square, fit.indices.df, fit.indices.srmr

    model = fa.Parameters(np.full(12, 0.7), np.full(12, 0.51))
    chi_square, df, srmr = fa.simulation_study(model, 600, statistics, n_replicates=20).mean()
    assert df == 54 - 16
    assert abs(chi_square - df) < 3 * np.sqrt(2 * df / 20)
    assert srmr < 0.03
