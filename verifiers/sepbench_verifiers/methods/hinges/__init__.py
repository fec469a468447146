"""Branch and bound for networks of affine maps and ReLUs, on what is left once the stable ReLUs are multiplied out."""
