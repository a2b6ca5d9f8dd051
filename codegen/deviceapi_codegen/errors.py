"""The generator's one error."""


class GeneratorError(Exception):
    """Input that cannot be generated from. The message names the place and is shown as it is."""
