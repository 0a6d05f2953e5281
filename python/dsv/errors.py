"""The errors that the helper commands report without a traceback."""


class UsageError(Exception):
    """The call cannot work as it stands. The message says what to change."""


class UnusableSourceError(Exception):
    """One video or image cannot be used. The message says why; the others are unaffected."""
