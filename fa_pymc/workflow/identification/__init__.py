"""Studies of identification."""
