"""Coordinates z in which a posterior is near N(0, I), and what is computed in them.

Each kind of model has a file that chooses the constants of the map from z to θ, and one that is
the compiled map with its log density. `density.py` joins the two for a data set.

    model         constants              compiled map
    exploratory   coordinates.py         kernels/exploratory.py
    any table     table_coordinates.py   kernels/constrained.py

Start with the docstring of `coordinates.py`. Both kinds use `transforms.py`, and a table also
`ridges.py`. The inverse of each map is `locate`, beside its constants. `bridge.py` integrates a
density, for the evidence and the weights of modes.
"""
