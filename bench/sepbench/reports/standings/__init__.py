"""Groups results into contests, and ranks their rows. It holds no word that a reader sees."""
