"""The base class of errors that are shown to users as a message, without a traceback."""


class CastscanError(Exception):
    """The message states the expected value, the actual value, the file, and what to do next."""
