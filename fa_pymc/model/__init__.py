"""PyMC: the distribution, the model, its optimiser and its sampler."""
