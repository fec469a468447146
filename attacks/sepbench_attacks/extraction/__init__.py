"""The `extraction` attack: learn the classifier's input grid and a linear copy of it, then attack the copy."""
