"""The failure of an attempt that ran out of time, as an exception."""

from perdure.durable.attempts import CHILD_STOPPED, TIMED_OUT
from perdure.errors import Failure

__all__ = ["CHILD_STOPPED", "timed_out"]


def timed_out() -> Failure:
    return Failure(str(TIMED_OUT["message"]), "TimeoutError", retry=True)
