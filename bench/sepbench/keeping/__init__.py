"""A built defense in the user's hands: asked about their own rows, saved, and loaded again."""
