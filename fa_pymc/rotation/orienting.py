"""`orient_draws` for the symmetries that take no rotation."""

from functools import partial

from fa_pymc.rotation.alignment import orient_draws

by_sign = partial(orient_draws, symmetry="signs")
by_permutation = partial(orient_draws, symmetry="permutations")
