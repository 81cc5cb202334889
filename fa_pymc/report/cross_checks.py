"""The engines and gradients, checked against each other: their findings, and the details."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from fa_pymc.display import Part, Table, magnitude
from fa_pymc.families.refusals import Feature
from fa_pymc.optimize.stationary import Kind
from fa_pymc.report.document import Finding, Gravity
from fa_pymc.workflow.evaluate import Classification, classify
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.verification import GRADIENT_TOLERANCE, Verification

FACTS = (
    *("ok", "failures", "log_likelihood_gap", "covariance_gap", "uniqueness_gap"),
    "gradient_error",
)
NEARBY = {
    Kind.MAXIMUM: "No small change in the estimates would improve the fit.",
    Kind.BOUNDARY_MAXIMUM: "Only an impossible value, such as a negative variance, fits better.",
    Kind.RIDGE: "Some changes in the estimates leave the fit exactly as it is.",
    Kind.SADDLE: "A small change in the estimates would improve the fit.",
    Kind.NOT_STATIONARY: "The optimiser stopped before it converged.",
}


@dataclass(frozen=True, eq=False)
class CrossChecks:
    """`checked` is by estimator. The first is the one that is reported."""

    checked: dict[str, Verification]

    @property
    def fit(self) -> Fit:
        return next(iter(self.checked.values())).scipy

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checked.values()) and not self._is_saddle

    @property
    def _is_saddle(self) -> bool:
        return self.kind is not None and self.kind.kind == Kind.SADDLE

    @property
    def _is_tied(self) -> bool:
        return any(check.tied for check in self.checked.values())

    @cached_property
    def kind(self) -> Classification | None:
        return classify(self.fit) if self.fit.family.offers(Feature.LIKELIHOOD_OF_FIT) else None

    @property
    def findings(self) -> list[Finding]:
        checks = self.checked.items()
        engines = [f"{name}, {text}" for name, check in checks for text in check.engine_failures]
        formulas = [f"{name}, {text}" for name, check in checks for text in check.formula_failures]
        if self._is_saddle:
            engines.append("ML, a better fit lies next to the one that was found")
        agreement = "two optimisers reach the same solution"
        if self._is_tied:
            agreement = "two optimisers reach solutions that fit equally well"
        return [
            _finding("Engines", engines, agreement, "Try another --seed, or a simpler model."),
            _finding(
                "Gradients",
                formulas,
                "the gradients are correct",
                "This points to a fault in fa_pymc or its installation: please report it.",
            ),
        ]

    @property
    def details(self) -> list[Part]:
        method = (
            f"{next(iter(self.checked.values())).shared} "
            "PyTensor's gradients must match the analytic ones within "
            f"{magnitude(GRADIENT_TOLERANCE)}, at random points and at the optimum. Every "
            "objective function, and the sampler's density, must match the textbook formula."
        )
        frame = pd.DataFrame({name: _column(check) for name, check in self.checked.items()})
        caption = "PyMC against SciPy; errors are relative"
        table = Table(caption, frame, formats=dict.fromkeys(frame, magnitude))
        parts: list[Part] = [method, table]
        if self._is_tied:
            parts.append("The differences are between two solutions that fit equally well.")
        if self.kind is not None:
            parts.append(NEARBY[self.kind.kind])
        return parts

    @property
    def facts(self) -> dict[str, Any]:
        checks = {
            name: {key: getattr(check, key) for key in FACTS}
            for name, check in self.checked.items()
        }
        return {"kind": self.kind and str(self.kind.kind), "checks": checks}


def _finding(topic: str, failures: list[str], if_passed: str, advice: str) -> Finding:
    if not failures:
        return Finding(topic, if_passed)
    text = f"CROSS-CHECK FAILED: for {'; for '.join(failures)}."
    headline = "A check of the computation failed, so do not rely on these numbers."
    return Finding(topic, text, Gravity.FAILED_CHECK, headline, advice)


def _column(check: Verification) -> pd.Series:
    objective, gradients = check.objective_name, check.gradient_errors.max(axis=1)
    rows = {
        f"{objective}, SciPy": f"{check.scipy.objective_value:.4f}",
        f"{objective}, PyMC": f"{check.pymc.objective_value:.4f}",
        f"difference in {objective}": check.log_likelihood_gap,
        "difference in implied covariances (standardised)": check.covariance_gap,
        "difference in uniquenesses (relative)": check.uniqueness_gap,
        **{f"gradient error, {name}": error for name, error in gradients.items()},
        "error against the textbook formula": check.value_error,
        "passed": "yes" if check.ok else "NO",
    }
    return pd.Series(rows, dtype=object)
