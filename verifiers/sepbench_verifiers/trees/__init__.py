"""Exact verification of decision trees, forests and boosted trees, in ℓ1, ℓ2 and ℓ∞."""
