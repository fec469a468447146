"""What a run stores, and the tables derived from it."""
