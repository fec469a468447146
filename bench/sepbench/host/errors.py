"""The error for bad input. It is defined here, below `contracts`, so that the host can raise it too."""


class InputError(ValueError):
    """The user's request or file is wrong. The message names the cause; the command exits 2."""
