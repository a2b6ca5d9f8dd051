"""The errors that the server's programs show to the operator, as opposed to those that API clients get."""


class SetupError(Exception):
    """The server cannot run with its current setup. The message gives the cause and the remedy, and is shown as is."""


class NoDriver(SetupError):
    """The driver could not be opened at start-up."""
