"""Factor models as plain PyMC: what `build_model` returns, and what the PyMC engine maximises."""
