"""The ways in which an attempt to learn or to run a step ends early."""


class RefusalError(ValueError):
    """Says why a call has to run as the Python loop."""


class FailedCheckError(Exception):
    """A native run has met a value that the step does not take, such as a wrong index.

    If it `has_drawn` random numbers, the loop can no longer meet the same values.
    """

    def __init__(self, message: str, has_drawn: bool) -> None:
        super().__init__(message)
        self.has_drawn = has_drawn


class Forbidden(BaseException):
    """Ends a rehearsal, before the step has a side effect. The step's own handlers let it pass."""
