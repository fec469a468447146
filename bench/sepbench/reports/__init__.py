"""Turns tables into pages, plots and files. `standings` ranks; every format prints what it decided."""
