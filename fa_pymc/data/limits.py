"""Sizes past which a job would exhaust an ordinary machine, and is refused before it starts."""

VARIABLES = 200_000
SQUARE = 20_000  # the lesser of rows and variables: a matrix of this side takes 3.2 GB
FACTORS = 100
DENSE_VARIABLES = 5_000  # for results that need a p × p eigendecomposition
ORDINAL_VARIABLES = 200  # their 20,000 correlations have a covariance matrix of 3 GB
DENSE_PARAMETERS = 8_000  # for results that need the whole information matrix
SCALED_TEST_PARAMETERS = 3_000  # every summary has that test, so it must not take minutes
SCALED_TEST_VARIABLES = 100  # with missing cells: it inverts a matrix of side p²/2
CLUSTER_SCORES = 1e8  # clusters × the saturated model's parameters, which take 800 MB
WEIGHTED_MEGABYTES = 2_000
DRAW_BYTES = 8e9


def require(size: float, limit: float, what: str, remedy: str) -> None:
    if size > limit:
        raise ValueError(f"Too many {what}: {size:,.0f}, where the limit is {limit:,.0f}. {remedy}")


def check_variables(p: int) -> None:
    require(p, VARIABLES, "variables", "Select fewer columns, or check that rows are observations.")


def check_draws(n_values: float, remedy: str) -> None:
    require(8 * n_values / 1e6, DRAW_BYTES / 1e6, "megabytes of draws", remedy)
