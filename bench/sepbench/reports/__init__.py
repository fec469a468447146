"""Turns tables into pages, plots and files.

`merging` joins folders, and `standings` ranks their rows into `boards`. `columns`, `notes`, `summary` and `wording`
hold every word that a reader sees beside a number. The formats only lay those out: `terminal`, `run`, `pages`,
`html`, `latex` and `plots`. `site` writes a leaderboard's folder.
"""
