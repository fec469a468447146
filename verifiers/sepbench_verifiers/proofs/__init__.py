"""Writes proofs in the format that the checker reads."""
