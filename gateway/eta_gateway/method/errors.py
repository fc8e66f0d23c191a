"""How the method, or a model under it, fails. The draft is never the fallback."""


class UnavailableError(Exception):
    """A model gave no usable answer, through no fault of the request."""

    code: str
    message: str


class ContextFullError(Exception):
    """The prompt and the tokens asked for do not fit the worker's context."""


class NoAnswerError(Exception):
    """The turn could be neither passed nor aligned. Trying again may help."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


class FlaggedError(Exception):
    """The policy wants an error in place of a flagged draft."""
