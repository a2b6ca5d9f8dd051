"""The generator's one error."""


class GeneratorError(Exception):
    """The input is not supported or not valid. The message says where, and is shown to the user as it is."""
