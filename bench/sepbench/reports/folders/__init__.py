"""What runs' and leaderboards' folders hold: tables as CSV, their merging, and adversarial examples."""
