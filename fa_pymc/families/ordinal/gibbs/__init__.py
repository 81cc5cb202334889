"""The ordered-probit posterior, by a parameter-expanded Gibbs sampler."""
