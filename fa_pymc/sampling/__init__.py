"""Coordinates z in which a posterior is near N(0, I), and what is computed in them.

Each kind of model has three files: one chooses the constants of the map from z to the parameters,
one is the compiled map with its log density, and one joins the two for a data set.

    model         constants              compiled map              joined
    exploratory   coordinates.py         kernels/exploratory.py    density.py
    a text        table_coordinates.py   kernels/constrained.py    table_density.py

Start with the docstring of `coordinates.py`. Both kinds use `positive.py` and `whitening.py`.
The inverse of each map is `locate`, beside its constants. `charts.py` and `bridge.py` integrate a
density, for the evidence and the weights of modes.
"""
