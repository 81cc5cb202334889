"""Point estimates, their errors and their checks."""
