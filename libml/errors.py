"""Exceptions that end a command early and do not indicate a bug."""


class UserError(Exception):
    """Invalid settings or data. The message names the cause and the remedy."""


class ParameterError(UserError):
    """A UserError that names parameters, so that each front end can spell them its own way.

    Parameters
    ----------
    template : str
        A %-format string, as in `logging`, with parameter names in backticks. It must not
        contain user data.
    *values : object
        The values of the template's placeholders. Front ends show them unchanged.
    """

    def __init__(self, template: str, *values: object):
        super().__init__(template, *values)
        self.template, self.values = template, values

    def __str__(self) -> str:
        return self.template % self.values if self.values else self.template


class DecodeError(Exception):
    """An item cannot be decoded. The message gives the reason."""


class DivergenceError(UserError):
    """Training reached NaN or infinity."""


class WorkerLostError(Exception):
    """Another worker of a distributed run has stopped."""


class Terminated(KeyboardInterrupt):
    """The process received SIGTERM, for example on preemption by a scheduler."""
