"""The failures that a user can act on. Each message names the cause."""


class CollectorError(Exception):
    code = "error"


class InvalidInput(CollectorError):
    code = "invalid_input"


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
