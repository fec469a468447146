"""Turns tables into pages, plots and files.

Each part imports only those before it: `standings`, `folders`, `text`, `figures`, `web`. Above them, `run` writes a
run's report and `site` a leaderboard.
"""
