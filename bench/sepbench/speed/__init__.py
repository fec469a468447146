"""`sepbench speed`: sepbench beside its peers, side by side in one run, and how its cost grows."""
