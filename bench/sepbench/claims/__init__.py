"""The paper's claims, checked by experiment. Each experiment is one file, and `page` runs them."""
