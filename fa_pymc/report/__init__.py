"""The whole analysis as a document, for a terminal, a browser or a script."""
