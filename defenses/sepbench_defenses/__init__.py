"""Built-in defenses and base models."""
