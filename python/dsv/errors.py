"""The errors that the helper commands report without a traceback."""


class UsageError(Exception):
    """The arguments or the input files are wrong. The message says what to change."""


class DeviceMemoryError(UsageError):
    """The GPU is too small for the call."""


class UnusableSourceError(Exception):
    """One video or image cannot be used. The message says why; the others are unaffected."""


class UnreachableSourceError(UnusableSourceError):
    """The source could not be read because of the storage or the machine, so a retry may work."""
