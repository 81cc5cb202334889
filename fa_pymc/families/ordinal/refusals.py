"""Refusing what is not offered for ordinal items."""

from typing import Any

from fa_pymc.data import limits
from fa_pymc.display import listing

AS_CONTINUOUS = "FactorModel(..., ordinal=False), or --ordinal none on the command line"


def not_offered(what: str, ordinal: list[Any], remedy: str, option: str = "") -> ValueError:
    """The refusal, which always says how to treat the columns as continuous."""
    return ValueError(
        f"{what} is not offered for ordinal columns, which {listing(ordinal, most=6)} "
        f"{'is' if len(ordinal) == 1 else 'are'} taken to be. {remedy}; or treat them as "
        f"continuous, with {option or AS_CONTINUOUS}."
    )


MAX_VARIABLES = 200  # their 20,000 correlations have a covariance matrix of 3 GB


def check_width(p: int) -> None:
    remedy = f"Select fewer, or treat them as continuous, with {AS_CONTINUOUS}."
    limits.require(p, MAX_VARIABLES, "variables for an ordinal model", remedy)
