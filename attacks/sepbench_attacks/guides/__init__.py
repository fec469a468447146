"""Where attacks get scores and gradients, also those that a defense hides."""
