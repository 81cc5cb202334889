"""The tolerances that several packages share. One that a single module needs is defined there."""

# What rounding leaves
RELATIVE_ROUNDING = 1e-14  # a loss that changes by a smaller share has only been rounded anew
SINGLE_PRECISION = 1e-6  # relative: storing a number in single precision changes it by less
NEGATIVE_BY_ROUNDING = 1e-8  # a standardised variance or eigenvalue of 0 may fall this far below
SINGULAR = 1e-10  # an eigenvalue or pivot of a matrix with a unit diagonal that counts as zero
LEAST_VARIANCE = 1e-12  # stands in for a variance or scale of zero, where one is divided by it
NEGLIGIBLE_LOADING = 1e-6  # standardised loadings of this length or less have no direction

# When two results are the same
SAME_ESTIMATE = 1e-3  # standardised estimates that differ by less would be printed alike
PERFECT_FIT = 1e-8  # a smaller discrepancy is zero, but for rounding and the lower bounds

# When a search ends. A score is the gradient per observation, scaled to the parameter's units.
SEARCH_SCORE = 1e-6  # every start is climbed to this score, which is enough to rank the optima
FINAL_SCORE = 1e-9  # the best optimum is climbed to this one, about all that rounding allows
STATIONARY = 1e-5  # the largest score at which an estimate is reported as converged
FLAT_CURVATURE = 1e-7  # a curvature per observation that counts as zero at an exact optimum
SUFFICIENT_DECREASE = 1e-4  # the customary constant of Armijo's condition for a line search
LOWEST_FLOOR = 1e-6  # the least lower bound on a uniqueness that leaves the algebra enough digits

# Central differences, in standardised units
DIFFERENCE_STEP = 1e-5  # near the cube root of the machine's precision, where the error is least
HESSIAN_STEP = 1e-4  # for differences of a gradient, which has fewer exact digits than a value
