"""The normal family's posterior: NUTS, with a quick search for an exploratory model's peaks."""

from dataclasses import dataclass

from fa_pymc.data.arrays import Array
from fa_pymc.exploratory.preconditioned import climb, starting_point
from fa_pymc.exploratory.solve import usual_start
from fa_pymc.families.sampler import MODE_TOLERANCE, KnownSolutions, Sampler
from fa_pymc.optimize.problem import Problem
from fa_pymc.optimize.search import Search, tally
from fa_pymc.sampling.density import USUAL, Density, Parameterization, gaussian_density
from fa_pymc.spec.point import Point

ADDED_SHARE = 0.05  # of a variable's variance given the others, added to a known solution's ψ


@dataclass(frozen=True)
class NormalSampler(Sampler):
    def density_at(self, problem: Problem, theta: Array, how: Parameterization = USUAL) -> Density:
        return gaussian_density(problem, theta, how)

    def search(self, problem: Problem, known: KnownSolutions) -> Search:
        """An exploratory model climbs only from the usual start and from the known solutions."""
        if not problem.can_rotate:
            return super().search(problem, known)
        points = [problem.point_at(theta) for theta in known.best_thetas]
        for rival in known.rivals:
            own = rival.scaling.stated.arrange(rival.values).take(0)
            in_units = Point(own.loadings, own.uniquenesses, own.intercepts)
            points.append(in_units.standardize(problem.data.center, problem.data.scale))
        starts = [starting_point(problem, usual_start(problem))]
        for x in points:
            starts.append(x._replace(uniquenesses=x.uniquenesses + ADDED_SHARE / x.precisions()))
        ends = [climb(problem, x.ravel(), MODE_TOLERANCE) for x in starts]
        return tally(ends, problem)
