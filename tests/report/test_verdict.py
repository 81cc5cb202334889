"""Each kind of trouble is planted, and must become the headline."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fa_pymc as fa
from fa_pymc.io.files import Source
from fa_pymc.report.analysis import PosteriorReport
from fa_pymc.report.cross_checks import CrossChecks
from fa_pymc.report.document import Finding, Gravity, Verdict
from fa_pymc.report.study import Request, Study, judgements
from tests.helpers import HS, QUIET, standard
from tests.workflow.selection.test_invariance import LABELLED, ONE, only
from tests.workflow.selection.test_invariance import simulated as in_groups

WELL = Finding("", "", headline="Well.")


def simulated(loadings, n):
    return pd.DataFrame(standard(loadings).simulate(n)).add_prefix("q")


def unlinked_forms():
    """No row has items of both halves, so one half's sign against the other is open."""
    rows = simulated(np.full((8, 1), 0.7), 400)
    rows.iloc[:200, :4] = rows.iloc[200:, 4:] = np.nan
    return rows


def study_of(rows, model):
    request = Request("rows", Source(fa.Moments.from_data(rows), rows, {}), "", 0, 1e-6)
    return Study(request, request.fitted(fa.FactorModel(model)))


def line(found, topic):
    return next(text for text in found["verdict"] if text.startswith(f"{topic}: "))


@given(st.lists(st.sampled_from(list(Gravity)[:-1]), min_size=1, unique=True))
def test_the_worst_finding_is_the_headline_in_any_order(gravities):
    findings = [Finding(one.name, "text", one, one.name, f"Mend {one.name}.") for one in gravities]
    verdict = Verdict.of(findings, [], WELL)
    assert verdict.headline == min(gravities).name
    assert verdict.lines["Next"].startswith(f"Mend {min(gravities).name}.")
    assert verdict.tone != "good"


@pytest.mark.parametrize(
    "model, headline",
    [
        (3, "The model fits well, and it is identified."),
        (1, "The model does not fit these data well."),
        (5, "The solution is improper"),
        (6, "The model is not identified"),
        ("f =~ x1 + x2\ng =~ x4 + x5 + x6\nf ~~ 0*g", "The model is not identified"),
        ("f =~ x4 + x5 + x6", "The model's fit cannot be tested."),
    ],
)
def test_headlines(facts, saved, model, headline):
    options = ("-k", model) if isinstance(model, int) else ("--model", saved(model))
    assert facts("fit", saved(HS), *options)["verdict"][0].startswith(headline)


def test_dependent_rows_come_first(facts, saved):
    headline, first, *_ = facts("fit", saved((HS - HS.mean()).cumsum()), "-k", 1)["verdict"]
    assert headline.startswith("The observations are not independent")
    assert first.startswith("Rows: ")


def test_an_open_sign_is_ambiguous_however_well_it_fits(facts, saved):
    found = facts("fit", saved(unlinked_forms()), "-k", 1)
    assert found["verdict"][0].startswith("The result is ambiguous")
    assert "The sign of q4, q5, q6 and q7 against" in line(found, "Identification")


def test_a_tie_in_the_sample_is_ambiguous_too():
    """Two unrelated triples of equal strength: one factor can take either."""
    covariance = np.kron(np.eye(2), np.full((3, 3), 0.5)) + 0.5 * np.eye(6)
    noise = np.random.default_rng(0).normal(size=(300, 6))
    white = np.linalg.qr(noise - noise.mean(axis=0)).Q
    study = study_of(pd.DataFrame(white @ np.linalg.cholesky(covariance).T), 1)
    assert study.identification.status in ("global", "local")
    assert Verdict.of(judgements(study), [], WELL).headline.startswith("The result is ambiguous")


def test_each_mode_of_a_posterior_has_its_own_table():
    posterior = fa.sample(unlinked_forms(), 1, draws=300, chains=2, **QUIET)
    report = PosteriorReport(posterior, None, None)
    assert [finding.gravity for finding in report.findings] == [Gravity.SEVERAL_MODES]
    _, first, _, second = report.section().parts[:4]
    products = [
        table.frame.loc["q0", "F1"] * table.frame.loc["q7", "F1"] for table in (first, second)
    ]
    assert_allclose(sorted(products), [-0.49, 0.49], atol=0.12)


def test_chains_that_did_not_mix_move_to_the_top(hs_posterior):
    stuck = hs_posterior.copy(deep=True)
    stuck.posterior["uniquenesses"].values[0] *= 2
    chains = PosteriorReport(stuck, None, None).chains
    verdict = Verdict.of(judgements(study_of(HS, 3)), [chains], WELL)
    assert verdict.headline.startswith("The sampler failed a check")
    assert verdict.sentences[1].startswith("Chains: The chains did not mix well")


def test_a_saddle_fails_the_check_even_if_the_engines_agree():
    checked = {"ML": fa.verify(HS, 3)}
    assert CrossChecks(checked).ok
    one = fa.fit(HS, 1).parameters
    padded = fa.Parameters(np.column_stack([one.loadings, np.zeros(9)]), one.uniquenesses)
    at_saddle = CrossChecks(checked)
    vars(at_saddle)["kind"] = fa.classify(padded, HS)
    assert not at_saddle.ok
    assert at_saddle.findings[0].gravity == Gravity.FAILED_CHECK


def test_heavy_tails_are_reported_for_each_family(hs_posterior):
    checks = replace(fa.predictive_checks(hs_posterior, draws=20), too_narrow=1.4)
    finding = PosteriorReport(hs_posterior, None, checks).findings[-1]
    assert finding.gravity == Gravity.NARROW_POSTERIOR
    assert "--family student" in finding.advice

    rows = simulated(np.full((6, 1), 0.7), 500)
    rows /= np.sqrt(np.random.default_rng(1).chisquare(4, (500, 1)) / 4)
    posterior = fa.sample(rows, fa.FactorModel(1, family="student"), draws=300, chains=2, **QUIET)
    parts = PosteriorReport(posterior, None, None).section().parts
    (about_nu,) = (part for part in parts if isinstance(part, str) and "ν" in part)
    lower, upper = map(float, re.search(r"from (\S+) to (\S+)\. ", about_nu).groups())
    assert 2.5 < lower < 4 < upper < 7


def test_groups_are_told_which_intercept_to_free(run, schools, three):
    command = "fit", schools, "--model", three, "--group", "school"
    out = run(*command)[1]
    assert "Metric invariance holds. Scalar invariance fails" in out
    assert "first --partial 'x3 ~ 1'" in out
    assert re.search(r"x3 ~ 1 +19\.193\nx7 ~ 1 +15\.021\n", out)  # lavaan's lavTestScore
    partial = "--equal", "loadings,intercepts", "--partial", "x3 ~ 1", "--partial", "x7 ~ 1"
    assert "Scalar invariance fails" not in run(*command, *partial)[1]


@pytest.mark.parametrize(
    "options, method",
    [
        (["--family", "student", "--group", "school"], "Student t"),
        (["--weights", "ageyr"], "sampling weights"),
    ],
)
def test_the_method_is_named(facts, schools, three, options, method):
    assert method in line(facts("fit", schools, "--model", three, *options), "Analysed")


@pytest.mark.parametrize("weights", [[], ["--weights", "w"]])
def test_a_t_model_is_told_which_covariance_it_lacks(facts, saved, weights):
    rng = np.random.default_rng(0)
    rows = simulated(np.column_stack([np.full(6, 0.6), [0.6, 0.6, 0, 0, 0, 0]]), 500)
    rows /= np.sqrt(rng.chisquare(5, (500, 1)) / 5)
    file = saved(rows.assign(w=rng.uniform(0.5, 2, 500)))
    model = saved(f"f =~ {' + '.join(rows)}")
    found = facts("fit", file, "--model", model, "--family", "student", *weights)
    assert "would help most is q0 ~~ q1" in line(found, "Next")
    assert ("sampling weights" in line(found, "Analysed")) == bool(weights)


@pytest.mark.parametrize("k", [0, 1])
def test_ordinal_items(facts, saved, k):
    found = facts("fit", saved((simulated(np.full((6, 1), 0.8), 500) > 0) * 1), "-k", k)
    assert "Every variable is treated as ordinal" in line(found, "Analysed")
    assert ("fits well" in found["verdict"][0]) == (k == 1)


def test_an_ordinal_analysis_claims_no_run_along_the_rotations(run, saved):
    answers = HS.iloc[:, :6].apply(lambda scores: pd.qcut(scores, 3, labels=False))
    code, out, err = run("analyze", saved(answers), "-k", 2, "--draws", 100, "--tune", 100)
    assert code == 0
    assert "Gibbs" in out
    assert not re.search("raw loadings|short run|NUTS", out)
    assert not re.search(r"\bML\b", out + err)


def test_a_comparison_says_when_criteria_disagree(run, saved):
    out = run("compare", saved(HS), "-k", "1-5", "--fast")[1]
    assert "Recommended: 3 factors. It fits well" in out
    assert "By BIC the best is 3 factors. By AIC the best is 4 factors." in out
    assert "The criteria disagree" not in out  # the verdict says that of parallel analysis alone
    assert re.search("RMSEA +CFI +TLI", out)


def test_an_improper_choice_is_in_the_headline(facts, saved):
    found = facts("compare", saved(HS), "-k", "1,4", "--fast")
    assert found["verdict"][0].startswith("Recommended: 4 factors. The solution is improper")
    assert "The best proper solution is 1 factor" in line(found, "Choice")


def test_models_are_compared_by_their_evidence(facts, saved, schools, three):
    one = saved(f"g =~ {' + '.join(HS)}", "one.txt")
    models = "--model", one, "--model", three
    found = facts("compare", schools, *models, "--fast", "--evidence", "--draws", 400)
    assert found["recommended"] == "three"
    assert found["table"]["three"]["probability"] > 0.99
    assert "By the evidence, the most probable is three" in line(found, "Choice")


def test_too_few_factors_get_no_recommendation(facts, saved):
    found = facts("compare", saved(HS), "-k", "1-2", "--fast")
    assert found["recommended"] is None
    assert "fails its test of fit" in line(found, "Choice")
    assert "Compare more factors" in line(found, "Next")


def test_a_marginal_step_of_invariance_does_not_hide_the_next(facts, saved):
    rows = in_groups(n=1000, loadings=only(2, -0.12), intercepts=only(4, 0.6))
    groups = line(facts("fit", saved(rows), "--model", saved(ONE), "--group", "g"), "Groups")
    assert "Metric invariance fails by its difference test" in groups
    assert "Scalar invariance fails by CFI" in groups


def test_the_command_names_the_marker_of_a_labelled_model(facts, saved):
    rows = saved(in_groups(loadings=only(1, -0.6)))
    command = "fit", rows, "--model", saved(LABELLED), "--group", "g"
    found = facts(*command)
    assert "first --partial 'f =~ y1'" in line(found, "Next")
    assert "addition" not in line(found, "Next")
    assert "a label holds its parameters equal across the groups" in line(found, "Groups")
    assert found["invariance_verdict"]["differing"][0]["term"] == "f =~ y1"
    mended = line(facts(*command, "--partial", "f =~ y1"), "Groups")
    assert "Partial scalar invariance holds, with f =~ y1 freed." in mended


def test_the_command_says_in_which_group_the_model_does_not_fit(facts, saved):
    found = facts("fit", saved(in_groups(split=True)), "--model", saved(ONE), "--group", "g")
    assert "does not fit in group b," in line(found, "Groups")
    assert "holds" not in line(found, "Groups")
    assert found["invariance_verdict"]["by_group"]["a"]["df"] == 9


def test_a_factor_of_noise_is_named(facts, saved):
    rows = simulated(np.repeat([[0.7], [0.0]], 4, axis=0), 400)
    text = saved("real =~ q0 + q1 + q2 + q3\nempty =~ q4 + q5 + q6 + q7")
    found = facts("fit", saved(rows), "--model", text)
    assert "The data do not show empty" in line(found, "Identification")
