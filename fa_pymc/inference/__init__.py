"""Sampling errors of estimates, and tests.

A standard error takes three steps. A family's `sampling_error` inverts the information A of the
solver's θ, and for robust errors makes A⁻¹BA⁻¹, with B from `row_scores`. The fit then steps θ both
ways along each principal direction, through any rotation. Last, the delta method
differences any reported quantity between those steps.
"""
