"""From a suite to records: planning, isolated workers, and the loop that stores their results."""
