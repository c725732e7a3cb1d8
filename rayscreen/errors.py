"""The error that every layer raises for a cause that the user can mend."""


class RayscreenError(ValueError):
    """Its message names the cause; the command prints it as one line."""
