import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from tests.helpers import BFI, HS, standard

R = json.loads((Path(__file__).parents[2] / "reference/exploratory.json").read_text())["criteria"]
CASES = {  # with missing values, we standardise each variable once and psych once for each pair
    "hs": (HS, False, 1e-6),
    "harman": (fa.datasets.harman74(), False, 1e-6),
    "bfi": (BFI, False, 5e-3),
    "polychoric": (BFI.iloc[:500, :10].dropna(), True, 1e-4),
}


@pytest.mark.parametrize("name", CASES)
def test_factor_eigenvalues_and_map_match_psych(name):
    data, ordinal, tolerance = CASES[name]
    found = fa.parallel_analysis(data, ordinal=ordinal, n_replicates=5)
    assert_allclose(found.factor_eigenvalues, R[name]["factor_eigenvalues"], atol=tolerance)
    assert_allclose(found.table()["MAP"][:7], R[name]["map"], atol=tolerance)
    assert found.criteria["Velicer's MAP"] == np.argmin(R[name]["map"]) + 1


def test_factor_thresholds_are_those_of_simulated_observations():
    rng, simulated = np.random.default_rng(1), []
    for _ in range(1000):
        matrix = np.corrcoef(rng.normal(size=(9, 301)))
        np.fill_diagonal(matrix, 1 - 1 / np.linalg.inv(matrix).diagonal())
        simulated.append(np.linalg.eigvalsh(matrix)[::-1])
    found = fa.parallel_analysis(HS, n_replicates=1000)
    assert_allclose(found.factor_thresholds, np.quantile(simulated, 0.95, axis=0), atol=0.02)


def test_the_criteria_say_whether_they_agree():
    clear = standard(np.kron(np.eye(3), np.full((5, 1), 0.7))).simulate(500, 0)
    assert "agree on 3 factors" in fa.parallel_analysis(clear).conclusion
    found = fa.parallel_analysis(HS)
    assert list(found.criteria) == [R["hs"]["n_components"], R["hs"]["n_factors"], 2]
    assert "disagree" in found.conclusion
    assert "2 to 3 factors" in found.conclusion


def test_wide_data_have_only_components():
    found = fa.parallel_analysis(np.random.default_rng(0).normal(size=(20, 40)))
    assert list(found.criteria.index) == ["parallel analysis of components"]
    assert "positive definite" in str(found)
