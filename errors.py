"""Errors that cross layers, and that an operator or a caller can fix."""


class ConfigError(Exception):
    """The server cannot start as configured. The message is shown as it is, with no traceback."""


class GrammarError(Exception):
    """A request's grammar failed midway. The message may quote it, so it stays out of the log."""
