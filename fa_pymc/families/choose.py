"""Choosing the family: the one place that knows which families there are."""

from importlib import import_module

from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.items import Coding
from fa_pymc.families.family import Family
from fa_pymc.spec.model import FactorModel


def choose_family(model: FactorModel, coding: Coding | None) -> Family:
    """The ordinal family if some variables have a `coding`, and otherwise the model's own.

    The family that `FactorModel` calls "name" is the `FAMILY` of `families/name/family.py`.
    """
    if coding is not None:
        return import_module("fa_pymc.families.ordinal.family").Ordinal(coding)
    return import_module(f"fa_pymc.families.{model.family}.family").FAMILY


def family_of(data: GroupedMoments, model: FactorModel) -> Family:
    return choose_family(model, None if data.items is None else data.items.coding)
