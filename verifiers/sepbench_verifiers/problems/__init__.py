"""What is to be proved: a set of inputs, and a condition on the outputs."""
