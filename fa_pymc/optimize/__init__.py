"""Models with fixed or equal parameters, in one group or several, solved in θ."""
