import json
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fa_pymc as fa
from fa_pymc.io import files
from fa_pymc.io.layout import ReadOptions
from tests.helpers import HS, pupils

LAVAAN = json.loads((Path(__file__).parents[2] / "reference" / "clusters.json").read_text())
TEXT = "visual =~ x1 + x2 + x3\n verbal =~ x4 + x5 + x6\n speed =~ x7 + x8 + x9"
SCALAR = fa.FactorModel(TEXT, group="school", equal=["loadings", "intercepts"])
TWO = "f =~ y1 + y2 + y3\n g =~ y4 + y5 + y6"

# The rules of make_clusters.R.
ROW, COLUMN = np.arange(1, 302)[:, None], np.arange(1, 10)
CLASS = np.where(ROW <= 156, ROW % 23, 23 + np.sqrt(4 * (ROW - 156).clip(0)).astype(int))
SCORES = HS + np.sin(CLASS**2 * np.ceil(COLUMN / 3)) + 0.5 * np.cos(CLASS**2 * COLUMN + COLUMN)
BACKGROUND = fa.datasets.holzinger_swineford(covariates=True)
OTHERS = {
    "class": CLASS[:, 0],
    "w": 0.25 + (ROW[:, 0] % 7) ** 2 / 8,
    "school": BACKGROUND["school"],
    "age": BACKGROUND["ageyr"] + BACKGROUND["agemo"] / 12,
}
ROWS = SCORES.assign(**OTHERS)
GAPPY = SCORES.mask((ROW * (COLUMN + 1) + COLUMN**2) % 11 == 0).assign(**OTHERS)


def robust_figures(fit):
    return np.append(fit.table()["se"], [fit.indices.chi_square_scaled, fit.indices.cfi_scaled])


@pytest.mark.parametrize(
    "case, rows, model, weights",
    [
        ("plain", ROWS, TEXT, None),
        ("gappy", GAPPY, TEXT, None),
        ("weighted", ROWS, TEXT, "w"),
        ("covariate", ROWS, f"{TEXT}\n visual + verbal + speed ~ age", None),
        ("scalar", ROWS, SCALAR, None),
        ("weighted_gappy_scalar", GAPPY, SCALAR, "w"),
    ],
)
def test_errors_and_scaled_tests_are_lavaans(case, rows, model, weights):
    fit = fa.fit(rows, model, weights=weights, cluster="class")
    found = [fit.indices.chi_square, fit.indices.chi_square_scaled, fit.indices.cfi_scaled]
    assert_allclose(found, list(LAVAAN[case]["measures"].values()), rtol=1e-3)
    theirs = pd.DataFrame({"group": 1} | LAVAAN[case]["table"])
    ours = fit.table().assign(group=lambda table: pd.factorize(table["group"])[0] + 1)
    both = ours.merge(theirs, on=["lhs", "op", "rhs", "group"], validate="1:1")
    assert len(both) == len(ours)
    assert_allclose(both["se_x"], both["se_y"], rtol=3e-3)


def test_invariance_rests_on_lavaans_scaled_difference():
    steps = fa.invariance(ROWS, TEXT, "school", cluster="class")
    assert_allclose(steps["chi_square_diff_scaled"][1:3], LAVAAN["steps"], rtol=1e-3)
    assert_allclose(steps["p_diff"][1:3], stats.chi2.sf(LAVAAN["steps"], 6), rtol=0.02)
    models = {"scalar": SCALAR, "configural": fa.FactorModel(TEXT, group="school")}
    table = fa.compare(ROWS, models=models, cluster="class", loo=False)
    assert_allclose(table["chi_square_diff_scaled"]["scalar"], LAVAAN["difference"], rtol=1e-3)


@pytest.mark.parametrize(
    "model",
    [
        fa.FactorModel(2),
        fa.FactorModel(2, family="student"),
        fa.FactorModel(f"{TWO}\n f ~ age", family="student", group="sex", equal=["loadings"]),
    ],
)
def test_copies_of_a_row_in_one_cluster_add_nothing(model):
    rng = np.random.default_rng(1)
    rows = pupils(150, 2, rng).drop(columns="school") / np.sqrt(rng.chisquare(6, (300, 1)) / 6)
    rows.iloc[::7, 1] = np.nan
    if model.is_text:
        rows = rows.assign(age=rng.normal(size=300), sex=np.arange(300) % 2)
    once = fa.fit(rows, model, cluster=np.arange(300))
    thrice = fa.fit(pd.concat([rows] * 3), model, cluster=np.tile(np.arange(300), 3))
    assert np.isfinite(robust_figures(once)).all()
    assert_allclose(robust_figures(thrice), robust_figures(once), rtol=2e-3)
    size = 150 if model.is_text else 300
    independent = fa.fit(rows, model).table()["se"] * np.sqrt(size / (size - 1))
    assert_allclose(once.table()["se"], independent, rtol=1e-4)
    if model.is_text:
        indices = [fit.modification_indices()["mi"].head() for fit in (once, thrice)]
        assert_allclose(*indices, rtol=2e-3)


def test_a_cluster_that_spans_groups_is_one_cluster():
    """Two groups that are copies of each other tell no more of what they share than one does."""
    rows = pupils(40, 6, np.random.default_rng(2))
    twice = pd.concat([rows.assign(copy=1), rows.assign(copy=2)])
    equal = ["loadings", "intercepts", "residuals"]
    both = fa.fit(twice, fa.FactorModel(TWO, group="copy", equal=equal), cluster="school")
    one = fa.fit(rows, TWO, cluster="school")
    errors = [fit.table().query("op == '=~'")["se"].head(6) for fit in (one, both)]
    assert_allclose(*errors, rtol=1e-3)
    assert both.error_df == 39
    replicated = fa.bootstrap(twice, both.model, cluster="school", n_replicates=4)
    assert_allclose(replicated.loadings.loc[1], replicated.loadings.loc[2], atol=1e-3)


def test_a_score_test_across_groups_that_share_clusters_is_walds():
    rng = np.random.default_rng(3)
    first = pupils(400, 3, rng)
    second = (0.95 * first + 0.31 * pupils(400, 3, rng)).assign(school=first["school"])
    rows = pd.concat([first.assign(wave=1), second.assign(wave=2)])

    def fitted(loadings, last=""):
        text = f"{TWO.replace('y2', loadings + '*y2')}\n {last}"
        return fa.fit(rows, fa.FactorModel(text, group="wave"), cluster="school")

    wald = fitted("c(a, b)", "gap := a - b").table()["z"].iloc[-1] ** 2
    found = fitted("c(a, a)").modification_indices(equalities=True)
    assert_allclose(found.query("lhs == 'f' and rhs == 'y2'")["mi"], [wald, wald], rtol=0.1)


def test_every_way_to_give_the_clusters_agrees(tmp_path, monkeypatch):
    rows = pupils(30, 6, np.random.default_rng(4)).sample(frac=1, random_state=0)
    expected = fa.fit(rows, 2, cluster="school")
    assert expected.names == ("y1", "y2", "y3", "y4", "y5", "y6")
    labels = rows["school"].map(lambda code: "0" * (code % 2) + str(code // 2))  # 1 and 01 too
    named = rows.assign(school=labels)
    named.to_csv(tmp_path / "rows.csv", index=False)
    monkeypatch.setattr(files, "CHUNK_CELLS", 300)
    streamed = files.read_source(
        tmp_path / "rows.csv", ReadOptions(keep=["school"], cluster="school")
    )
    assert streamed.rows is None
    fa.save(expected, tmp_path / "fit.nc")
    for fit in (
        fa.fit(rows, 2, cluster=rows["school"].sort_index()),
        fa.fit(rows, 2, cluster=rows["school"].to_numpy()),
        fa.fit(rows.to_numpy()[:, :6], 2, cluster=list(labels)),
        fa.fit(named.astype({"school": pd.CategoricalDtype(ordered=True)}), 2, cluster="school"),
        fa.fit(dd.from_pandas(named, 3, sort=False), 2, cluster="school"),
        fa.fit(streamed.data, 2),
        fa.load(tmp_path / "fit.nc"),
    ):
        assert_allclose(robust_figures(fit), robust_figures(expected), rtol=1e-5)
        assert_allclose(fit.intraclass_correlations, expected.intraclass_correlations)
        assert fit.error_df == 29


def test_a_dict_of_groups_shares_its_labels():
    rows = pupils(30, 8, np.random.default_rng(5)).assign(sex=np.arange(240) % 2)
    model = fa.FactorModel(TWO, group="sex", equal=["loadings"])
    parts = {0: rows.query("sex == 0"), 1: rows.query("sex == 1")[::-1]}
    found, expected = (fa.fit(data, model, cluster="school") for data in (parts, rows))
    assert_allclose(robust_figures(found), robust_figures(expected), rtol=1e-5)


def test_intraclass_correlations_are_those_of_an_analysis_of_variance():
    fit = fa.fit(GAPPY, TEXT, cluster="class")
    for name, found in fit.intraclass_correlations.items():
        classes = [own.to_numpy() for _, own in GAPPY[name].dropna().groupby(GAPPY["class"])]
        ratio, sizes = stats.f_oneway(*classes).statistic, np.array([*map(len, classes)])
        size = (sizes.sum() - sizes @ sizes / sizes.sum()) / (len(sizes) - 1)
        assert found == pytest.approx((ratio - 1) / (ratio + size - 1))
    assert "Intraclass correlations" in fit.summary()


def test_intervals_and_p_values_take_t_on_the_clusters():
    fit = fa.fit(pupils(25, 8, np.random.default_rng(6)), TWO, cluster="school")
    table = fit.table().query("se > 0")
    assert_allclose(table["upper"], table["estimate"] + stats.t.ppf(0.975, 24) * table["se"])
    assert_allclose(table["p_value"], 2 * stats.t.sf(table["z"].abs(), 24))
    assert [test.name for test in fit.indices.tests] == ["scaled"]
    assert fit.indices.p_value == fit.indices.p_value_scaled


def test_the_bootstrap_resamples_clusters():
    rows = pupils(60, 12, np.random.default_rng(7))
    found = fa.bootstrap(rows, TWO, cluster="school", n_replicates=100)
    expected = fa.fit(rows, TWO, cluster="school").standard_errors()
    assert_allclose(found.mean, expected.mean, rtol=0.25)
    assert (found.mean > 1.4 * fa.fit(rows, TWO).standard_errors().mean).all()


def test_clusters_add_no_factors():
    rng = np.random.default_rng(8)
    school = np.repeat(np.arange(40), 40)
    noise = rng.normal(size=(1600, 8)) + rng.normal(size=(40, 8))[school]
    assert fa.parallel_analysis(noise).n_factors > 0
    assert fa.parallel_analysis(noise, cluster=school).n_factors == 0
    assert fa.compare(noise, [0, 1, 2], loo=False).index[0] > 0
    assert fa.compare(noise, [0, 1, 2], loo=False, cluster=school)["recommended"][0]


def test_too_few_clusters_are_noted():
    def notes(rows):
        return " ".join(fa.fit(rows, TWO, cluster="school").notes)

    rows = pupils(60, 8, np.random.default_rng(9))
    assert "clusters" not in notes(rows)
    assert "too few: 12" in notes(few := rows.query("school < 12"))
    assert "do not outnumber the 19 parameters" in notes(few)
    assert "so unequal in size" in notes(rows.assign(school=rows["school"].clip(20)))


@pytest.mark.parametrize(
    "model, cluster, complaint",
    [
        (TEXT, "clas", "cluster must name a column"),
        (TEXT, ROWS["class"].mask(ROWS.index == 3), "cluster is missing for 1 observation"),
        (TEXT, [" ", *"ab" * 150], "cluster is missing for 1 observation"),
        (TEXT, [1, 2], "one value for each of the 301 observations"),
        (TEXT, np.ones(301), "in one cluster"),
        (TEXT, "x1", "both the cluster and a variable"),
        (SCALAR, "school", "both the group and the cluster"),
        (SCALAR, ROWS["school"], "In group .* one cluster"),
    ],
)
def test_bad_clusters_are_refused(model, cluster, complaint):
    with pytest.raises(ValueError, match=complaint):
        fa.fit(ROWS, model, cluster=cluster)


def test_a_posterior_refuses_clusters():
    for call in (
        lambda **given: fa.sample(ROWS, TEXT, **given),
        lambda **given: fa.laplace(ROWS, TEXT, **given),
        lambda **given: fa.build_model(ROWS, TEXT, **given),
        lambda **given: fa.fit(ROWS, TEXT, priors=fa.Priors(), **given),
        lambda **given: fa.compare(ROWS, [1], **given),
        lambda **given: fa.compare(ROWS, [1], loo=False, evidence=True, **given),
    ):
        with pytest.raises(ValueError, match=r"not offered with clusters.*as independent"):
            call(cluster="class")


def test_ordinal_items_keep_their_clusters_in_the_bootstrap_and_in_a_file(tmp_path):
    rows = pupils(60, 12, np.random.default_rng(10), intraclass=0.5)
    answers = rows.drop(columns="school").apply(np.digitize, bins=[-0.7, 0, 0.7])
    answers = answers.assign(school=rows["school"], sex=np.arange(720) % 2)
    fit = fa.fit(answers, model := fa.FactorModel(TWO, group="sex"), cluster="school")
    expected = fit.standard_errors().loadings.to_numpy().sum()
    found = fa.bootstrap(answers, model, cluster="school", n_replicates=30)
    assert found.loadings.to_numpy().sum() == pytest.approx(expected, rel=0.12)
    assert expected > 1.15 * fa.fit(answers, model).standard_errors().loadings.to_numpy().sum()
    fa.save(fit, tmp_path / "fit.nc")
    loaded = fa.load(tmp_path / "fit.nc")
    assert_allclose(loaded.table()["upper"], fit.table()["upper"])
    assert_allclose(loaded.intraclass_correlations, fit.intraclass_correlations)


def test_a_saved_fit_gives_no_modification_indices_that_miss_the_clusters(tmp_path):
    fit = fa.fit(pupils(30, 8, np.random.default_rng(5)), TWO, cluster="school")
    with pytest.raises(ValueError, match="need the observations"):
        fit.without_rows().modification_indices()
    fa.save(fit, tmp_path / "fit.nc")
    found = fa.load(tmp_path / "fit.nc").modification_indices(equalities=True)
    pd.testing.assert_frame_equal(found, fit.modification_indices(equalities=True))
