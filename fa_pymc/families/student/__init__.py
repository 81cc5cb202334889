"""The Student t family: a Gaussian row over √w, with w ~ Gamma(ν/2, rate ν/2) for each row."""
