import re
from pathlib import Path

import pytest

import fa_pymc as fa
from fa_pymc.data.items import Coding
from fa_pymc.families.choose import choose_family
from fa_pymc.families.refusals import WITH_CLUSTERS, WITH_WEIGHTS, Feature, check_design
from fa_pymc.spec.model import FAMILIES

MANUAL = Path(__file__).parents[2] / "docs" / "non-gaussian.md"
BY_NAME = {
    f'family="{name}"': choose_family(fa.FactorModel(1, family=name), None) for name in FAMILIES
} | {"Ordinal items": choose_family(fa.FactorModel(1), Coding(("x",), ((0, 1),)))}


def test_the_manual_lists_every_refusal_and_no_other():
    section = MANUAL.read_text(encoding="utf-8").split("## What is not offered")[1].replace("`", "")
    listed = {
        name: {re.sub(r" \(.*", "", entry).lower() for entry in entries.split("; ")}
        for name, entries in re.findall(r"^\| (.+) \| (.+) \|$", section, re.MULTILINE)[1:]
    }
    table = {name: family.remedies for name, family in BY_NAME.items()}
    table |= {"Sampling weights": WITH_WEIGHTS, "Clusters": WITH_CLUSTERS}
    assert listed == {name: set(map(str.lower, own)) for name, own in table.items() if own}


@pytest.mark.parametrize("name", BY_NAME)
def test_a_family_refuses_what_it_lists_and_gives_the_remedy(name):
    family = BY_NAME[name]
    for feature in set(Feature) - set(family.remedies):
        family.require(feature)
    for feature, remedy in family.remedies.items():
        with pytest.raises(ValueError, match=f"not offered.*{re.escape(remedy)}"):
            family.require(feature)


def test_weights_are_refused_only_if_there_are_some():
    check_design(Feature.LOO, None)
    with pytest.raises(ValueError, match=r"not offered with sampling weights.*loo=False"):
        check_design(Feature.LOO, "weight")
