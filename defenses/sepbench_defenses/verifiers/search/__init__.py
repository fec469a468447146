"""Dear proofs for ReLU networks: optimised bounds, branch and bound, and a mixed-integer program."""
