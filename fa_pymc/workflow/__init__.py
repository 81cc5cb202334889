"""The public functions and their results, with labels and in the data's units."""
