import arviz as az
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from fa_pymc.workflow.bayes import sample
from tests.helpers import HS, QUIET, random_parameters, standard, with_gaps

MODEL = standard(np.kron(np.eye(2), np.full((5, 1), 0.7)))


def test_loo_on_holzinger_swineford(monkeypatch):
    sample_fitted, trees = sample.sample_fitted, []

    def keeping(*arguments, **options):
        trees.append(sample_fitted(*arguments, **options))
        return trees[-1]

    monkeypatch.setattr(sample, "sample_fitted", keeping)
    table = fa.compare(HS, [2, 3, 4], **QUIET)
    assert list(table.index[table["recommended"]]) == [3]
    assert table["elpd_loo"].is_monotonic_decreasing
    assert_allclose(table.elpd_loo[3] - table.elpd_loo[2], 48, atol=2)
    assert_allclose([table.elpd_diff[3], table.dse[3]], [3.5, 3.5], atol=1.5)
    assert_allclose(table.elpd_loo[3], az.loo(fa.extend(trees[1], "log_likelihood")).elpd)
    assert "overfactored" in table["flags"][4]
    assert table["flags"][3] == ""


def test_without_rows_only_the_fast_form_works():
    moments = fa.Moments.from_covariance(HS.corr(), 301)
    with pytest.raises(ValueError, match="needs the raw data"):
        fa.compare(moments, [1, 2])
    table = fa.compare(moments, range(5), loo=False)
    assert table.index[0] == 3
    assert "22.897" in repr(table)
    assert_allclose(table.chi_square[[0, 3]], [918.8516, 22.8967], atol=1e-4)


def test_parallel_analysis_takes_no_form_for_a_factor():
    rows = fa.Parameters(np.full((12, 1), 0.7), np.full(12, 0.51)).simulate(2000)
    rows = np.array(rows)
    rows[:950, :6] = rows[1050:, 6:] = np.nan  # a hundred rows answer both forms
    linked = fa.parallel_analysis(rows)
    assert (linked.n_factors, linked.doubt) == (1, "")
    assert "no guide" in str(fa.parallel_analysis(np.delete(rows, np.s_[950:1050], axis=0)))
    rng = np.random.default_rng(0)
    noise = [np.where(np.isnan(rows), np.nan, rng.normal(size=rows.shape)) for _ in range(40)]
    assert sum(fa.parallel_analysis(x, n_replicates=50).n_factors > 0 for x in noise) <= 6


def test_parallel_analysis():
    found = fa.parallel_analysis(HS, n_replicates=2000)
    rng = np.random.default_rng(1)
    noise = [np.linalg.eigvalsh(np.corrcoef(rng.normal(size=(9, 301))))[::-1] for _ in range(2000)]
    assert_allclose(found.thresholds, np.quantile(noise, 0.95, axis=0), atol=0.012)
    assert_allclose(found.eigenvalues, np.linalg.eigvalsh(HS.corr())[::-1])
    assert found.n_factors == 3
    assert fa.parallel_analysis(random_parameters(200, 2, 0).simulate(50)).n_factors == 2


@pytest.mark.parametrize("fault", [None, "gaps", "doublet", "tails"])
def test_each_predictive_check_fires_only_on_its_own_fault(fault):
    rows, rng = MODEL.simulate(600), np.random.default_rng(1)
    if fault == "gaps":
        rows = with_gaps(rows, 0.03)
    if fault == "doublet":
        rows[:, [1, 7]] += 0.5 * rng.normal(size=(600, 1))
    if fault == "tails":
        rows /= np.sqrt(rng.chisquare(12, (600, 1)) / 12)
    checks = fa.predictive_checks(fa.sample(rows, 2, draws=400, chains=2, **QUIET), draws=200)
    assert (checks.residuals_ok, checks.kurtosis_ok) == (fault != "doublet", fault != "tails")
    assert ("between 1 and 7" in " ".join(checks.concerns)) == (fault == "doublet")
    assert "residual" in str(checks)


def test_methods_are_compared_for_a_text_in_groups():
    table = fa.datasets.holzinger_swineford(covariates=True)
    model = fa.FactorModel("verbal =~ x4 + x5 + x6", group="school", equal="loadings")
    found = fa.compare_methods(table, model, **QUIET)
    assert found.estimates.shape == (12, 4)
    assert found.overview["gap_from_nuts"].max() < 0.1
    assert "Pasteur" in str(found)


def test_methods_agree_when_the_data_are_many():
    found = fa.compare_methods(MODEL.simulate(3000), 2, **QUIET)
    assert list(found.overview.index) == ["ML", "MAP", "Laplace", "NUTS"]
    assert found.overview["gap_from_nuts"].max() < 0.005
    assert_allclose(found.widths[["ML", "Laplace"]], found.widths[["NUTS", "NUTS"]], rtol=0.12)
    assert "Pareto k" in str(found)


@pytest.mark.parametrize("by_name", [False, True])
def test_the_most_factors_tried_are_recommended_only_if_they_fit(by_name):
    rows = standard(np.kron(np.eye(3), np.full((4, 1), 0.7))).simulate(500)

    def compared(ks):
        return fa.compare(rows, {k: k for k in ks} if by_name else ks, loo=False)

    too_few, enough = compared([1, 2]), compared([1, 2, 3])
    assert not too_few["recommended"].any()
    assert "fails its test of fit" in too_few.attrs["verdict"][0]
    assert list(enough.index[enough["recommended"]]) == [3]


@pytest.mark.parametrize("ordinal", [(True, False), (False, True), ("auto", False)])
def test_a_density_is_not_compared_with_a_probability(ordinal):
    answers = np.digitize(MODEL.simulate(200), [-0.5, 0.5])
    models = {str(option): fa.FactorModel(2, ordinal=option) for option in ordinal}
    with pytest.raises(ValueError, match="cannot be compared with the density"):
        fa.compare(answers, models=models, loo=False)
