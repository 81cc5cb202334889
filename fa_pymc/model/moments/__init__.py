"""The moments of a user's PyMC model, read from its graph, for judging its identification."""
