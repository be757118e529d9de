"""The failures that a user can act on. Each message names the cause."""


class CollectorError(Exception):
    code = "error"


class InvalidInput(CollectorError):
    code = "invalid_input"


class NotATrace(InvalidInput):
    """The file is of another kind, as most files in a job's folder are."""

    code = "not_a_trace"


class StillBeingWritten(InvalidInput):
    """Raised only for a caller that can wait for the rest."""


class UnsupportedVersion(CollectorError):
    code = "unsupported_version"


class TooLarge(CollectorError):
    code = "too_large"


class NotFound(CollectorError):
    code = "not_found"


class Conflict(CollectorError):
    code = "conflict"


class Unavailable(CollectorError):
    """Nothing was stored, and the same request may succeed later."""

    code = "unavailable"
