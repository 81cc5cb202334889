"""What users see of a fit with regressions."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fa_pymc as fa

MEASUREMENT = "f =~ a1 + a2 + a3\ng =~ b1 + b2 + b3\n"
MEDIATION = MEASUREMENT + "f ~ a*age\ng ~ b*f + age\nindirect := a*b"
PATHS = "a1 ~ a*age\ny ~ b*a1 + age\nindirect := a*b"


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((10, 300))
    f = 0.5 * noise[0] + noise[1]
    g = 0.6 * f + noise[2]
    columns = {f"a{j}": f + 0.7 * noise[2 + j] for j in (1, 2, 3)}
    columns |= {f"b{j}": g + 0.7 * noise[5 + j] for j in (1, 2, 3)}
    return pd.DataFrame(columns | {"age": 40 + 10 * noise[0], "y": g + noise[9]})


def test_a_covariate_is_no_factor(rows):
    fit = fa.fit(rows, MEDIATION)
    errors = fit.standard_errors()
    for frame in (fit.loadings, fit.factor_correlation, fit.factor_scores(rows), errors.loadings):
        assert list(frame.columns) == ["f", "g"]
    for table in (fit.variance_explained, fit.determinacy, fa.reliability(fit)):
        assert list(table.index) == ["f", "g"]
    assert not errors.withheld and fit.table()["se"].notna().all()
    for text in (str(fit), fit.summary()):
        assert all(words in text for words in ("2 factors", "g ~ f", "indirect := a", "R²"))


def test_a_path_model_is_least_squares(rows):
    fit = fa.fit(rows, PATHS)
    line = stats.linregress(rows["age"], rows["a1"])
    assert fit.n_factors == 0 and "Loadings" not in str(fit)
    assert fit.standardized().communalities["a1"] == pytest.approx(line.rvalue**2, abs=1e-5)


@pytest.mark.parametrize("more", ["g ~ f", "g ~ f\ny ~ g"])
def test_a_saturated_structure_leaves_the_reliability_as_it_is(rows, more):
    plain = MEASUREMENT + ("y ~~ g + f" if "y" in more else "")
    with_paths = MEASUREMENT + more + (" + f" if "y" in more else "")
    first, second = (fa.reliability(fa.fit(rows, text)) for text in (plain, with_paths))
    pd.testing.assert_frame_equal(first, second, atol=1e-4)
    assert list(second["n_items"]) == [3, 3]


def test_an_indicator_that_predicts_keeps_its_loading(rows):
    fit = fa.fit(rows, "f =~ a1 + a2 + a3\ny ~ a2 + f")
    listed = fit.table().set_index(["lhs", "op", "rhs"])["standardized"]
    unit = fit.standardized()
    assert unit.loadings.loc["a2", "f"] == pytest.approx(listed["f", "=~", "a2"])
    assert unit.uniquenesses["a2"] == pytest.approx(listed["a2", "~~", "a2"])
    assert unit.loadings.loc["y", "f"] == 0
    with pytest.raises(ValueError, match='method="regression"'):
        fit.factor_scores(rows, "bartlett")


def test_the_likelihood_of_new_rows_is_given_their_covariates(rows):
    old, new = rows[:200], rows[200:]
    line = stats.linregress(old["age"], old["y"])
    spread = np.std(old["y"] - line.slope * old["age"])
    expected = stats.norm.logpdf(new["y"], line.intercept + line.slope * new["age"], spread).sum()
    fit = fa.fit(old, "y ~ age")
    for data in (new, fa.Moments.from_data(new)):
        assert fa.log_likelihood(fit, data) == pytest.approx(expected, abs=1e-3)
    with pytest.warns(UserWarning, match="Left out 200 observations"):
        found = fa.log_likelihood(fit, pd.concat([new, old.assign(age=np.nan)]))
    assert found == pytest.approx(expected, abs=1e-3)


def test_the_bootstrap_covers_regressions_and_defined_parameters(rows):
    found = fa.bootstrap(rows, PATHS, n_replicates=100).intervals()
    wald = fa.fit(rows, PATHS).standard_errors().intervals()
    for term in [("regressions", "y", "a1"), ("defined", "indirect", "")]:
        assert found.loc[term, "se"] == pytest.approx(wald.loc[term, "se"], rel=0.25)
        assert found.loc[term, "lower"] < wald.loc[term, "estimate"] < found.loc[term, "upper"]


@pytest.mark.parametrize("text", [MEDIATION, MEASUREMENT + "f ~ age + 0.1*g\ng ~ f"])
def test_the_diagram_has_boxes_for_columns_and_a_label_for_each_path(rows, text):
    from matplotlib.figure import Figure
    from matplotlib.patches import Ellipse, Rectangle

    fit, ax = fa.fit(rows, text), Figure().subplots()
    fa.plots.path_diagram(fit, ax=ax)
    shapes = [type(patch) for patch in ax.patches]
    assert (shapes.count(Ellipse), shapes.count(Rectangle)) == (2, 7)
    paths = fit.table().query("op == '~'")["standardized"]
    assert {f"{value:z.2f}" for value in paths} <= {
        one.get_text().replace("−", "-") for one in ax.texts
    }


def t_rows(nu):
    rng = np.random.default_rng(0)
    x, *noise = rng.normal(size=(6, 3000))
    noise = noise * np.sqrt(nu / rng.chisquare(nu, len(x)))
    factor = 0.6 * x + 0.8 * noise[0]
    return pd.DataFrame({f"y{i}": factor + 0.6 * noise[i] for i in range(1, 5)}).assign(x=x)


@pytest.mark.parametrize("nu, truth", [(4, 0.36 / (0.36 + 0.64 * 2)), (1.5, 0)])
def test_a_t_fit_has_the_share_of_variance_that_a_covariate_explains(nu, truth):
    fit = fa.fit(t_rows(nu), fa.FactorModel("f =~ y1 + y2 + y3 + y4; f ~ x", family="student"))
    assert fit.r_squared["f"] == pytest.approx(truth, abs=0.04)
    path = fit.table().query("op == '~'")["standardized"].item()
    assert path**2 == pytest.approx(fit.r_squared["f"], abs=1e-9)


def test_a_label_that_groups_share_is_standardised_in_the_first():
    data = t_rows(30).assign(g=np.repeat(["a", "b"], 1500))
    data.loc[data["g"] == "b", "x"] *= 2
    table = fa.fit(data, fa.FactorModel("y1 ~ c(b, b)*x; twice := 2*b", group="g")).table()
    first, second, twice = table.query("op in ['~', ':=']")["standardized"]
    assert twice == pytest.approx(2 * first) and abs(first - second) > 0.1
