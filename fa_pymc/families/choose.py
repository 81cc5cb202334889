"""Choosing the family by the model and the data: the one place that knows which there are."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, Names, as_rows
from fa_pymc.data.distortion import harm_of_scoring
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.items import (
    LONG_SCALE,
    Coding,
    Items,
    check_listed,
    choose_ordinal,
    has_ordered_columns,
    in_battery,
    with_ranks,
    without_ranks,
)
from fa_pymc.data.moments import Moments
from fa_pymc.display import listing
from fa_pymc.families.family import Family
from fa_pymc.families.refusals import Feature
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import Priors, can_rotate
from fa_pymc.spec.syntax import DEGREES_OF_FREEDOM, INTERCEPT, THRESHOLD, mistake, plain_spelling

logger = logging.getLogger("fa_pymc")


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
    occasions: Sequence[Names] = (),
    gaussian_for: str = "",
) -> Items | None:
    """The model's rows if it takes some of their columns as ordinal, and otherwise None.

    `data` are as the user gave them. `moments` and any `table` have the model's variables, and
    the `weights`, `clusters` and `groups` are those of that table's rows. The last two arguments
    are those of `observe`.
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
    candidates = moments.names if spellings else ()  # thousands of names take a while to spell
    columns = tuple(name for name in candidates if plain_spelling(name) in spellings)
    is_ordinal = choose_ordinal(model.ordinal, moments, table, columns)
    if model.family_terms:
        is_ordinal = _with_stated_items(is_ordinal, moments.names, model)
    reason = ""
    if model.ordinal == "auto":
        modelled = np.array([name not in columns for name in moments.names], dtype=bool)
        is_long, reason = _misleading_scales(
            moments, table, modelled, is_ordinal, groups, occasions
        )
        scales = tuple(name for name, is_own in zip(moments.names, is_long) if is_own)
        if table is None or hasattr(table, "to_delayed"):
            gaussian_for = Feature.SUMMARIES
        if reason and (subject := gaussian_for or needs_numbers(model, scales)):
            logger.warning(
                "%s is not offered for ordinal items, so %s are taken as continuous. That may "
                "mislead: %s. Pass ordinal=False to silence this warning.",
                *(subject, listing(scales, most=6), reason),
            )
            reason = ""
        is_ordinal = is_ordinal | is_long if reason else is_ordinal
    if not is_ordinal.any():
        return None
    # The refusals come before the answers are read, so they know only which columns are ordinal.
    categories = tuple((0, 1) if is_item else () for is_item in is_ordinal)
    family = choose_family(model, Coding(moments.names, categories))
    if model.family != FactorModel.family:
        family.require(Feature.OTHER_FAMILY, f"family={model.family!r}")
    if table is None or hasattr(table, "to_delayed"):
        family.require(Feature.SUMMARIES)
    frame = table if isinstance(table, pd.DataFrame) else pd.DataFrame(as_rows(table)[0])
    items = Items.of(frame, is_ordinal, weights, clusters, groups)
    given = {plain_spelling(name) for name in model.covariates}
    covariates = tuple(name for name in moments.names if plain_spelling(name) in given)
    return replace(items, coding=replace(items.coding, reason=reason), covariates=covariates)


def _misleading_scales(
    moments: Moments,
    table: Any,
    modelled: Array,
    is_ordinal: Array,
    groups: Array | None,
    occasions: Sequence[Names],
) -> tuple[Array, str]:
    """True (p,) for the rating scales not yet ordinal; and any bias from taking them as numbers."""
    is_item = in_battery(moments, table, modelled, LONG_SCALE)
    is_long = is_item & ~is_ordinal
    if not is_long.any() or len(is_long) > limits.ORDINAL_VARIABLES:
        return is_long, ""
    if table is not None and not hasattr(table, "to_delayed"):
        rows = as_rows(with_ranks(table))[0]
    else:
        assert moments.excerpt is not None
        rows = moments.excerpt.rows
    comparisons = {}
    if groups is not None:
        comparisons["groups"] = [rows[groups == g][:, is_item] for g in np.unique(groups)]
    if occasions:
        spellings = [plain_spelling(name) for name in moments.names]
        places = np.vectorize(lambda name: spellings.index(plain_spelling(name)))(occasions)
        comparisons["occasions"] = [rows[:, own] for own in places[:, is_item[places].all(axis=0)]]
    items = rows if is_item.all() else rows[:, is_item]
    return is_long, harm_of_scoring(items, is_long[is_item], comparisons)


def needs_numbers(model: FactorModel, items: Names | None = None) -> str:
    """Name anything in the model that the `items` can have only if they are continuous.

    Their intercepts and residual variances are in the observed units, unless the model speaks of
    thresholds or of the parameterisation too.
    """
    if model.family != FactorModel.family:
        return Feature.OTHER_FAMILY
    if model.family_terms or "thresholds" in model.equal:
        return ""
    if model.parameterization != FactorModel.parameterization:
        return ""
    terms = model.text.terms if model.is_text else ()
    if items is None:
        items = tuple(model.text.observed) if model.is_text else ()
    stated = {
        plain_spelling(term.lhs)
        for term in terms
        if (term.op == INTERCEPT or term.is_variance) and (term.values or term.labels)
    }
    if {"intercepts", "residuals"} & {*model.equal} or stated & {*map(plain_spelling, items)}:
        return "A restriction of intercepts or residual variances in the items' observed units"
    return ""


def unequal_scales(model: FactorModel, priors: Priors | None) -> str:
    """The feature's name if the priors fix an exploratory model's rotation; otherwise empty."""
    is_held = model.is_exploratory and not can_rotate(model, priors)
    return Feature.UNEQUAL_LOADING_SCALES if is_held else ""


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
