"""NumPy and SciPy: likelihood, solvers, curvature, rotation and alignment."""
