"""The sampler's densities and their gradients, as plain loops that Numba compiles once.

Compiled code may use only what is defined in this folder, since the cache is keyed on its files.
"""
