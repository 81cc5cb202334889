"""The Gibbs sampler for ordinal items, which draws their latent responses with the parameters.

model.py      the table on which the prior is stated, and the way back to the user's table
density.py    the compiled density of that table's parameters, given the responses
sweep.py      the compiled steps: the responses, the thresholds, the other parameters
chains.py     starting, tuning and running chains
prior.py      the prior again, with NumPy
modes.py      separate modes, and their weights
"""
