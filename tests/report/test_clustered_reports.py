import numpy as np
import pytest

import fa_pymc as fa
from tests.helpers import pupils

ROWS = pupils(40, 8, np.random.default_rng(0))


def test_a_report_allows_for_clusters_or_says_that_it_did_not(facts, saved):
    found = facts("fit", saved(ROWS), "-k", 2, "--cluster", "school")
    expected = fa.fit(ROWS, 2, cluster="school").indices.chi_square_scaled
    assert found["indices"]["chi_square_scaled"] == pytest.approx(expected, rel=1e-4)
    assert found["n_clusters"] == 40 and "school" not in found["variables"]
    verdict = " ".join(found["verdict"])
    assert "intraclass correlations" in verdict
    assert "too few" not in verdict and "as independent" not in verdict
    ignored = facts("fit", saved(ROWS), "-k", 2, "--exclude", "school")
    assert "taken as independent" in " ".join(ignored["verdict"])


def test_too_few_clusters_reach_the_verdict(facts, saved):
    found = facts(
        "fit", saved(ROWS.assign(school=ROWS["school"] // 4)), "-k", 2, "--cluster", "school"
    )
    assert "The clusters are too few: 10" in " ".join(found["verdict"])


def test_analyze_refuses_clusters(run, saved):
    code, _, complaint = run("analyze", saved(ROWS), "-k", 2, "--cluster", "school")
    assert code == 2 and "not offered with clusters" in complaint
