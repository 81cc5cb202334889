"""What the sampler is given, for tests of its insides."""

from fa_pymc.workflow.bayes.sample import known_solutions


def target_of(fit, priors):
    sampler = fit.family.sampler
    problem = sampler.pose(fit.data, fit.model, priors)
    return sampler.target(problem, known_solutions(fit.data, fit))
