"""The errors that reach a user as one message and an exit status."""


class ReftrainError(Exception):
    exit_status: int


class CheckError(ReftrainError):
    """A check failed."""

    exit_status = 1


class InputError(ReftrainError):
    """A flag or a file is wrong."""

    exit_status = 2


class RunError(ReftrainError):
    """A run started and broke."""

    exit_status = 3
