"""Finding the ordinal columns of a user's data, and refusing what is not offered for them."""

from fa_pymc.data.groups import GroupedMoments
from fa_pymc.families.ordinal.refusals import not_offered


def refuse_ordinal(data: GroupedMoments, what: str, remedy: str, option: str = "") -> None:
    """For whatever needs the Gaussian likelihood."""
    if data.items is not None:
        raise not_offered(what, data.items.coding.ordinal, remedy, option)
