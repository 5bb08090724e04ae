"""The two ways in which an attempt to learn a step ends early."""


class RefusalError(ValueError):
    """Says why a call has to run as the Python loop."""


class Forbidden(BaseException):
    """Ends a rehearsal, before the step has a side effect. The step's own handlers let it pass."""
