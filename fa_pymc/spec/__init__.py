"""The description of a model: its parameters, its text and its priors."""
