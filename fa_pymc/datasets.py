"""Published data sets, bundled for examples and tests."""

from importlib.resources import files

import pandas as pd

from fa_pymc.data.moments import Moments

__all__ = ["bfi", "harman74", "holzinger_swineford"]


def holzinger_swineford(covariates: bool = False) -> pd.DataFrame:
    """Nine ability tests, x1 … x9, taken by 301 children.

    x1–x3 are visual, x4–x6 verbal and x7–x9 speeded. `covariates=True` adds sex, ageyr, agemo
    and school.

    Holzinger, K. and Swineford, F. (1939). A study in factor analysis: the stability of a
    bi-factor solution. Supplementary Educational Monographs 48. As distributed with R's lavaan.
    """
    table = _read("holzinger_swineford.csv")
    return table if covariates else table.loc[:, "x1":]


def bfi(covariates: bool = False) -> pd.DataFrame:
    """25 personality items on a six-point scale, from 2,800 people, with 508 missing values.

    `covariates=True` adds gender (1 for men, 2 for women), education (1 to 5) and age.

    Items from the International Personality Item Pool (Goldberg, 1999), collected by the SAPA
    project (Revelle, Wilt and Rosenthal, 2010). As distributed with R's psych.
    """
    table = _read("bfi.csv")
    return table if covariates else table.loc[:, :"O5"]


def harman74() -> Moments:
    """Correlations of 24 psychological tests taken by 145 children.

    Harman, H. H. (1976). Modern Factor Analysis, 3rd edition, Table 7.4. As distributed with R.
    """
    return Moments.from_covariance(_read("harman74.csv"), n_obs=145)


def _read(name: str) -> pd.DataFrame:
    with (files("fa_pymc.data") / "tables" / name).open("rb") as stream:
        return pd.read_csv(stream)
