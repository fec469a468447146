"""Ways to decide a problem about a graph. `verifier` chooses among them."""
