"""The machine that sepbench runs on: its files, its locks and its description. Nothing here knows of a benchmark."""
