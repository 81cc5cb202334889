"""When long answer scales are taken as ordinal."""

from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fa_pymc as fa
from fa_pymc.data import distortion
from fa_pymc.workflow.observations import observe
from tests.workflow.ordinal.cases import rated, rated_in_groups

ONE = "f =~ " + " + ".join(f"q{j}" for j in range(1, 9))
OPPOSITE = rated(500, 0.8, np.tile([1.0, -1.0], 4), 0)
GRADED = np.linspace(-0.5, 0.5, 8)


def reason(data, model=0, **options):
    items = observe(data, fa.FactorModel(model, group=options.pop("group", None)), **options)
    return items.moments.items and items.moments.items.coding.reason


def test_the_curvature_of_a_quadratic_is_its_own():
    z = stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)
    rows = np.column_stack([z + 0.2 * (z**2 - 1) / 2, 0 * z, np.nan * z, 7 - z - 0.05 * z**2])
    rows[::2, -1] = np.nan
    assert distortion.curvatures(rows) == pytest.approx([0.2, 0, 0, -0.1], abs=0.005)


def test_the_distortion_of_loadings_is_what_the_test_of_equal_loadings_gains():
    rows = rated_in_groups(30_000, 0.7, GRADED, 0, 0.8)
    models = [
        fa.FactorModel(ONE, group="g", equal=own, ordinal=False) for own in ([], ["loadings"])
    ]
    wide, narrow = (fa.fit(rows, model).log_likelihood for model in models)
    gained = (2 * (wide - narrow) - 7) / np.sqrt(7)
    parts = [own.drop(columns="g").to_numpy(float) for _, own in rows.groupby("g")]
    found = distortion.loadings_distortion(parts)
    assert found == pytest.approx(gained, rel=0.3)
    reversed_item = [part * np.r_[-1, np.ones(7)] for part in parts[::-1]]
    assert distortion.loadings_distortion(reversed_item) == pytest.approx(found)


def test_opposite_skews_give_no_false_factor(tmp_path):
    assert fa.compare(OPPOSITE, [1, 2], loo=False, ordinal=False).index[0] == 2
    table = fa.compare(OPPOSITE, [1, 2], loo=False)
    assert table["recommended"][1]
    assert distortion.FALSE_FACTOR in table.attrs["verdict"][-1]
    fa.save(fa.fit(OPPOSITE, 1), tmp_path / "fit.nc")
    assert distortion.FALSE_FACTOR in fa.load(tmp_path / "fit.nc").describe_variables()


def test_groups_and_occasions_count_only_if_their_means_differ():
    for difference in (0, 0.8):
        rows = rated_in_groups(400, 0.7, GRADED, 1, difference)
        assert reason(rows.drop(columns="g")) is None
        assert ("between groups" in (reason(rows, ONE, group="g") or "")) == bool(difference)
        waves = [own.drop(columns="g").add_suffix(f"_{g}") for g, own in rows.groupby("g")]
        wide = pd.concat([own.reset_index(drop=True) for own in waves], axis=1)
        found = reason(wide, occasions=[tuple(own) for own in waves])
        assert ("between occasions" in (found or "")) == bool(difference)


def test_mild_skews_count_in_a_sample_large_enough_to_show_them():
    rows = rated_in_groups(15_000, 0.7, GRADED / 4, 0, 0.5)
    assert reason(rows[::12], ONE, group="g") is None
    assert "between groups" in reason(rows, ONE, group="g")
    rows = rated(60_000, 0.8, np.tile([0.3, -0.3], 4), 0)
    assert reason(rows[:2500]) is None
    assert reason(rows) == distortion.FALSE_FACTOR


def test_a_failing_step_is_put_down_to_skew_only_if_the_means_differ():
    rows = rated_in_groups(1400, 0.7, np.full(8, 1.0), 0, 0.6)
    alike = rated_in_groups(1400, np.r_[0.2, [0.7] * 7], np.full(8, 1.0), 0, 0)
    alike = pd.concat([rows.query("g == 0"), alike.query("g == 1")], ignore_index=True)
    for data, failing, is_doubted in [(rows, "strict", True), (alike, "metric", False)]:
        found = fa.invariance(data, ONE, "g").attrs
        assert found["failing"] == failing
        assert ("items are skewed" in " ".join(found["verdict"])) == is_doubted


def test_a_floor_is_ordinal_on_scales_of_any_length():
    for points in (5, 7, 11):
        assert reason(rated(300, 0.6, np.full(6, 2.0), 0, points=points)) == distortion.FLOOR
        assert reason(rated(3000, 0.8, np.zeros(6), 0, points=points)) is None


@pytest.mark.parametrize("scale", ["", *"ACENO"])
@pytest.mark.filterwarnings("ignore:Left out")
def test_mild_skews_stay_continuous(scale):
    bfi = pd.read_csv(files("fa_pymc.data") / "tables" / "bfi.csv")
    items = [name for name in bfi.columns[:25] if name.startswith(scale)]
    for group in (None, "gender", "education"):
        assert reason(bfi, "f =~ " + " + ".join(items), group=group) is None


def test_binary_items_that_are_half_of_the_columns_are_ordinal():
    rows = fa.datasets.holzinger_swineford()[["x1", "x2", "x3", "x4", "x5", "x6"]]
    rows = rows.assign(**{name: 1 * (rows[name] > rows[name].mean()) for name in rows.columns[:3]})
    assert fa.fit(rows, 1).ordinal == ["x1", "x2", "x3"]


@pytest.mark.parametrize(
    "call",
    [
        lambda: fa.fit(OPPOSITE, 1, priors=fa.Priors()),
        lambda: fa.fit(OPPOSITE, fa.FactorModel(1, family="student")),
        lambda: fa.fit(fa.Moments.from_data(OPPOSITE), 1),
        lambda: fa.fit(OPPOSITE, ONE + "\nq1 ~ 0*1\nf ~ 1"),
        lambda: fa.compare(OPPOSITE, models={"a": ONE, "b": ONE + "\nq1 ~~ 1*q1"}, loo=False),
        lambda: fa.score(fa.fit(OPPOSITE, 1).parameters, OPPOSITE),
    ],
)
def test_what_needs_numbers_gets_them_with_a_warning(call, caplog):
    call()
    assert "taken as continuous. That may mislead: their unequal skews" in caplog.text


def test_a_scale_can_have_more_thresholds_than_the_model_has_variables():
    rows = rated_in_groups(400, 0.8, np.linspace(0, 1.2, 4), 0, 0.8, points=11)
    table = fa.invariance(rows, "f =~ q1 + q2 + q3 + q4", "g")
    assert {"thresholds", "metric"} <= {*table.attrs["holding"]}


def test_rare_answers_whose_shared_thresholds_cross_by_chance_are_fitted():
    rng = np.random.default_rng(77)
    loadings = rng.uniform(0.55, 0.8) + rng.uniform(-0.08, 0.08, 8)
    n, points = rng.choice([150, 300, 500, 1000]), rng.choice([5, 5, 7, 11])
    difficulties = rng.uniform(-0.3, 1.2) + np.linspace(0, rng.uniform(0, 1.5), 8)
    rows = rated_in_groups(n, loadings, difficulties, 77, rng.uniform(0.2, 1), points)
    fit = fa.fit(rows, fa.FactorModel(ONE, group="g", equal=["thresholds", "loadings"]))
    stated = fit.table().query("op == '|'").groupby(["group", "lhs"])["estimate"]
    assert stated.diff().min() < 0
    assert np.diff(fit.family.cuts(fit.estimate)).min() >= 0  # as scores and reliability take them
