"""`sepbench prove`: instances of the verification competition, each in a process with limits."""
