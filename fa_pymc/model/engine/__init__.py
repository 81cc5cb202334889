"""The PyMC engine: a model's own log density and PyTensor's gradient, under `pm.find_MAP`."""
