"""The operator graph of a network, and how it is read from a torch module."""
