"""What each of torch's core (ATen) operators adds to a graph. A file for each family, with a table `RULES`.

A rule takes the builder and the operator's own arguments, under their names in torch's schema; a call with any other
argument is refused. An argument that depends on the input is `Traced`, and any other tensor is a constant. A rule
returns ids, or computes with torch on its arguments, and returns the `Traced` results.
"""
