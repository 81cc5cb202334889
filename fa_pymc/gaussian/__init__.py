"""The Gaussian likelihood and its derivatives."""
