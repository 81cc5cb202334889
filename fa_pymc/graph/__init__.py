"""PyTensor: the likelihood as a graph. Shares no code with `core`, which checks it."""
