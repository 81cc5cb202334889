"""The layout of a DataTree of draws, and its one reader."""
