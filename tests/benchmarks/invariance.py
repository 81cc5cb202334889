"""Invariance for ordinal items: its speed beside lavaan's, and its verdicts on simulated truth."""

import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import fa_pymc as fa
from tests.benchmarks.common import header, row
from tests.workflow.selection.test_invariance import advised, only, simulated
from tests.workflow.selection.test_invariance_steps import ordinal_study

FIVE = "\n".join(f"{f} =~ " + " + ".join(f"{f}{i}" for i in range(1, 6)) for f in "ACENO")
TRUTHS = {  # the differences in the last group, the shift of its threshold, and what to free
    "Invariant": ({}, 0, None),
    "One threshold, by 0.5": ({}, 0.5, "y3 | t1"),
    "The marker's loading, by half": ({"loadings": only(1, -0.4)}, 0, "f =~ y1"),
    "One intercept, by 0.4": ({"intercepts": only(5, 0.4)}, 0, "y5 ~ 1"),
}


def speed():
    rows, seconds = fa.datasets.bfi(covariates=True), np.inf
    model = fa.FactorModel(FIVE, ordinal=True, unit_variance=True)  # lavaan is slow with markers
    for _ in range(2):
        began = time.process_time()
        table = fa.invariance(rows, model, "gender")
        seconds = min(seconds, time.process_time() - began)
    print(f"The whole study, with each group's own fit, takes {seconds:.2f} CPU seconds.")
    header("Step", "Scaled χ²", "lavaan's", "Difference", "lavaan's", "lavaan's seconds so far")
    with TemporaryDirectory() as folder:
        rows.to_csv(data := Path(folder, "rows.csv"), index=False)
        for step, syntax in table.attrs["syntax"].items():
            Path(folder, step).write_text(syntax + "\n")
        files = [Path(folder, step) for step in table.index]
        command = ["Rscript", Path(__file__).with_suffix(".R"), data, *files]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as lavaan:
            for (step, own), line in zip(table.iterrows(), lavaan.stdout):
                so_far, statistic, difference = map(float, line.split())
                figures = own.chi_square_scaled, statistic, own.chi_square_diff, difference, so_far
                row(step, *(f"{figure:.1f}" for figure in figures))


def verdicts(n_samples):
    header("Categories", "Truth", "Some step fails", "Right advice", "Other advice")
    for n_categories in (2, 3, 4):
        for name, (differences, shift, term) in TRUTHS.items():
            if term == "y5 ~ 1" and n_categories == 2:
                term = "y5 | t1"  # which is the same parameter
            counts = np.zeros(3, dtype=int)
            for seed in range(100, 100 + n_samples):
                rows = simulated(seed, 600, **differences)
                table = ordinal_study(rows, n_categories, shift=shift)
                advice = advised(table)
                counts += [
                    bool(table.attrs["failing"]),
                    advice == [term],
                    advice not in ([], [term]),
                ]
            row(n_categories, name, *(f"{count} of {n_samples}" for count in counts))


if __name__ == "__main__":
    verdicts(int(sys.argv[1]) if sys.argv[1:] else 20)
    speed()
