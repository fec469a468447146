"""Every word beside a number, and the formats of text.

`wording`, `columns`, `notes` and `summary` say it once. `terminal`, `pages` and `latex` only lay it out.
"""
