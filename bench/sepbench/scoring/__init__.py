"""The harness: it asks the defense, runs the attacks, and alone decides what counts."""
