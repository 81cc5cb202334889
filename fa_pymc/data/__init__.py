"""Tables to moments: reading, checking and summarising data."""
