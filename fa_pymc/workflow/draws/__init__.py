"""Making the DataTree of draws, from the posterior or the prior: aligned and labelled."""
