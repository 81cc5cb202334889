"""The description of a model: its parameters, its syntax and its priors."""
