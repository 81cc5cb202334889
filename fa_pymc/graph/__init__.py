"""The likelihood as a PyTensor graph. It shares no code with the NumPy one, which checks it."""
