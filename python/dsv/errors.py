"""The errors that the helper commands report without a traceback."""


class UsageError(Exception):
    """The call cannot work as it stands. The message says what to change."""


class DeviceMemoryError(UsageError):
    """The GPU is too small for the call."""


class UnusableSourceError(Exception):
    """One video or image cannot be used. The message says why; the others are unaffected."""


class UnreachableSourceError(UnusableSourceError):
    """The fault lies with the storage or the machine, so another run may well succeed."""
