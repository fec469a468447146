"""Help for plugin authors: a file to start from, conformance checks, and the list of what is installed."""
