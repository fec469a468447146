"""A network as a graph of operators, and its readers."""
