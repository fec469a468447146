"""Replays proofs. It shares no code with the prover, and imports neither sepbench nor torch.

Read it in this order: `rounding`, `files`, `regions`, `program`, `network`, `reader`, `property` and `replay`; `trees`
and `cells` stand alone. A proof's numbers are hints: whatever they are, each bound that is worked out from them holds.
"""
