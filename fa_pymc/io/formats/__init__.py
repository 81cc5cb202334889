"""One reader for each kind of file. Each gives the layout, and the cells in chunks."""
