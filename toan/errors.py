"""The error that users are meant to read."""


class InputError(ValueError):
    """Bad input. The message names the cause; the command line prints it without a traceback."""
