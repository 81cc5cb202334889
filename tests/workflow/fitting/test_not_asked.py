"""An item that one group was not asked."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from tests.workflow.selection.test_invariance import ONE, advised, only, simulated


def without(item, group, rows=None):
    rows = simulated() if rows is None else rows
    return rows.assign(**{item: rows[item].mask(rows["g"] == group)})


@pytest.mark.parametrize(
    "item, group, family", [("y3", "b", "normal"), ("y1", "a", "normal"), ("y1", "b", "student")]
)
def test_with_nothing_equal_each_group_is_fitted_by_itself(item, group, family):
    rows, text = without(item, group), f"{ONE}; y2 ~~ y4" + "; nu == 8" * (family == "student")
    rows["w"] = np.random.default_rng(0).uniform(1, 2, len(rows))  # so a t model is scaled too

    def fitted(rows, text, **options):
        return fa.fit(rows, fa.FactorModel(text, family=family, **options), weights="w")

    fit = fitted(rows, f"{text}; {item} ~~ y6", group="g")
    apart = [
        fitted(rows[rows["g"] != group], f"{text}; {item} ~~ y6"),
        fitted(rows[rows["g"] == group], text.replace(f"{item} +", "")),
    ]
    assert fit.df == sum(one.df for one in apart)
    assert fit.log_likelihood == pytest.approx(sum(one.log_likelihood for one in apart))
    assert fit.indices.chi_square == pytest.approx(
        sum(one.indices.chi_square for one in apart), 1e-4
    )
    mean_scaling = sum(one.df * one.indices.scaling_factor for one in apart) / fit.df
    assert fit.indices.scaling_factor == pytest.approx(mean_scaling, 1e-3)
    assert f"Group {group} has no value of {item}" in fit.summary()
    assert fit.table()["se"].notna().all()


def test_with_other_values_missing_too_the_fit_does_not_depend_on_the_items_units():
    rows, items = without("y3", "a"), [f"y{j}" for j in range(1, 7)]
    rows[items] = rows[items].mask(np.random.default_rng(0).random((len(rows), 6)) < 0.1)
    model = fa.FactorModel(ONE, group="g", equal=["loadings", "intercepts", "residuals"])
    fit, rescaled = fa.fit(rows, model), fa.fit(rows.assign(y3=50 + rows["y3"] / 10), model)
    assert rescaled.converged
    assert rescaled.indices.chi_square == pytest.approx(fit.indices.chi_square, abs=1e-4)


@pytest.mark.parametrize("item, group", [("y1", "a"), ("y4", "b")])
def test_invariance_counts_only_the_items_that_both_groups_have(item, group):
    table = fa.invariance(without(item, group, simulated(intercepts=only(5, 0.5))), ONE, "g")
    assert list(table["df"]) == [14, 18, 22, 27]
    assert advised(table) == ["y5 ~ 1"]


def test_the_posterior_and_a_saved_fit_have_the_same_parameters(tmp_path):
    rows, model = without("y3", "b"), fa.FactorModel(ONE, group="g")
    fit, posterior = fa.fit(rows, model), fa.sample(rows, model, draws=400, progressbar=False)
    assert posterior.posterior.sizes["parameter"] == fit.indices.n_parameters
    loadings = posterior.posterior["loadings"].mean(["chain", "draw"])
    assert_allclose(loadings.to_numpy().ravel(), fit.loadings.to_numpy().ravel(), atol=0.05)
    assert "has no value of y3" in repr(fa.identify(posterior))
    fa.save(fit, tmp_path / "fit.nc")
    assert fa.load(tmp_path / "fit.nc").indices.chi_square == pytest.approx(fit.indices.chi_square)


def test_an_item_that_nobody_has_or_a_factor_that_a_group_lacks_is_refused():
    with pytest.raises(ValueError, match="Empty columns"):
        fa.fit(simulated().assign(y2=np.nan), fa.FactorModel(ONE, group="g"))
    model = fa.FactorModel("f =~ y1 + y2 + y3 + y4; h =~ y5 + y6", group="g")
    with pytest.raises(ValueError, match="no indicator of h"):
        fa.fit(without("y5", "b", without("y6", "b")), model)
