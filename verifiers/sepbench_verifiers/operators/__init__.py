"""What a node of a network computes, and all that a proof may know of it. A file for each family."""
