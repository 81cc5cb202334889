"""All that differs between normal, Student t and ordinal observations."""
