"""Errors that are for the operator rather than for a client."""


class SetupError(Exception):
    """The server cannot run with its current setup. The message gives the cause and the remedy, and is shown as is."""


class NoDriver(SetupError):
    """The driver cannot be opened at the start."""
