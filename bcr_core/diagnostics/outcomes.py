"""The exceptions with which a check of `bcr doctor --run` reports an outcome other than success."""


class CheckFailedError(Exception):
    """A check completed, and its result is incorrect."""


class CheckSkipped(Exception):
    """A check does not apply on this machine."""
