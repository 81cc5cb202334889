"""What the observed moments leave undetermined."""
