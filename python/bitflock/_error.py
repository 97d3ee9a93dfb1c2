"""The one exception that the package raises."""

FAILED = 1
BAD_INPUT = 2
SIGNAL_BASE = 128


class Error(Exception):
    """A command did not finish. `str(error)` is its message.

    `exit_status` is 1 if the run failed, 2 for bad usage or input, and 128 + signal if stopped.
    """

    def __init__(self, message: str, exit_status: int) -> None:
        super().__init__(message, exit_status)  # both, so that it can be pickled
        self.exit_status = exit_status

    def __str__(self) -> str:
        return str(self.args[0])
