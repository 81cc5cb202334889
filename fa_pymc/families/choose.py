"""Choosing the family by the model and the data: the one place that knows which there are."""

from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array, Names, as_rows
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.items import (
    Coding,
    Items,
    check_listed,
    choose_ordinal,
    has_ordered_columns,
    without_ranks,
)
from fa_pymc.data.moments import Moments
from fa_pymc.families.family import Family
from fa_pymc.families.refusals import Feature
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.syntax import DEGREES_OF_FREEDOM, THRESHOLD, mistake, plain_spelling


def choose_family(model: FactorModel, coding: Coding | None) -> Family:
    """The ordinal family if some variables have a `coding`, and otherwise the model's own.

    The family that `FactorModel` calls "name" is the `FAMILY` of `families/name/family.py`.
    """
    if coding is not None:
        return import_module("fa_pymc.families.ordinal.family").Ordinal(coding)
    return import_module(f"fa_pymc.families.{model.family}.family").FAMILY


def family_of(data: GroupedMoments, model: FactorModel) -> Family:
    return choose_family(model, None if data.items is None else data.items.coding)


def find_items(
    data: Any,
    moments: Moments,
    table: Any,
    model: FactorModel,
    weights: Array | None = None,
    clusters: Array | None = None,
    groups: Array | None = None,
) -> Items | None:
    """The model's rows if it takes some of their columns as ordinal, and otherwise None.

    `data` are as the user gave them. `moments` and any `table` have the model's variables, and
    the `weights`, `clusters` and `groups` are those of that table's rows.
    """
    if isinstance(model.ordinal, tuple):
        check_listed(
            model.ordinal, (*getattr(data, "columns", getattr(data, "names", ())), *moments.names)
        )
    if table is not None and has_ordered_columns(data):
        table = without_ranks(table, data)
    elif table is None and hasattr(data, "columns"):
        by_name = {str(name): name for name in data.columns}
        table = data[[by_name[str(name)] for name in moments.names]]  # with their own types
    continuous = model.covariates
    if model.is_text and model.ordinal == "auto":
        continuous = tuple(model.text.unexplained_predictors)
    spellings = {plain_spelling(name) for name in continuous}
    columns = tuple(name for name in moments.names if plain_spelling(name) in spellings)
    is_ordinal = choose_ordinal(model.ordinal, moments, table, columns)
    if model.family_terms:
        is_ordinal = _with_stated_items(is_ordinal, moments.names, model)
    if not is_ordinal.any():
        return None
    # The refusals come before the answers are read, so they know only which columns are ordinal.
    categories = tuple((0, 1) if is_item else () for is_item in is_ordinal)
    family = choose_family(model, Coding(moments.names, categories))
    if model.family != FactorModel.family:
        family.require(Feature.OTHER_FAMILY, f"family={model.family!r}")
    if moments.weighting is not None:
        family.require(Feature.WEIGHTS)
    if table is None or hasattr(table, "to_delayed"):
        family.require(Feature.SUMMARIES)
    frame = table if isinstance(table, pd.DataFrame) else pd.DataFrame(as_rows(table)[0])
    return Items.of(frame, is_ordinal, weights, clusters, groups)


def _with_stated_items(is_ordinal: Array, names: Names, model: FactorModel) -> Array:
    """A variable with stated thresholds is ordinal, as in lavaan, unless `ordinal` says otherwise.

    Terms that belong to another family are refused here, so that they are never ignored.
    """
    spellings = np.array([plain_spelling(name) for name in names])
    if model.ordinal == "auto":
        stated = [plain_spelling(term.lhs) for term in model.family_terms if term.op == THRESHOLD]
        is_ordinal = is_ordinal | np.isin(spellings, stated)
    for term in model.family_terms:
        if term.op == DEGREES_OF_FREEDOM:
            choose_family(model, None).check_nu(term)
        elif plain_spelling(term.lhs) not in spellings[is_ordinal]:
            raise mistake(term.line, f"{term} needs an ordinal variable. List it in ordinal=.")
    return is_ordinal
