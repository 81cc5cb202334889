"""The cross-check behind `verify`.

`comparison`, `witness` and `result` serve any objective. Each kind of model has a file that fits
it with both engines, sets up a `Reference`, and holds every likelihood to it.
"""
