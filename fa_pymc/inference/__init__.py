"""Sampling errors of estimates, and tests.

A standard error takes three steps. `sampling_error` inverts the information A of the solver's θ,
and for robust errors makes A⁻¹BA⁻¹, with B from `row_scores`; a fit's method of that name chooses.
The fit then steps θ both ways along each principal direction, through any rotation (`rotated`).
Last, `delta_method` differences any reported quantity between those neighbours.
"""
