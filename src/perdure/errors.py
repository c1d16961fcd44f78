"""The errors that perdure raises. Those that belong to one store or host stand beside it, and derive from these."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Literal


class PerdureError(Exception):
    """The base of every error that perdure raises."""


@dataclass(frozen=True, slots=True)
class Problem:
    """One fault in a chart. As text it is one line with all of its parts.

    Attributes:
        message: What is wrong.
        path: Where in the chart, such as `states.paid.on.SHIP`.
        file: The chart's file, if known.
        line: The line in that file, if known.
        fix: A likely fix, if there is one.
    """

    message: str
    path: str = ""
    file: str | None = None
    line: int | None = None
    fix: str | None = None

    def __str__(self) -> str:
        origin = f"{self.file}:{self.line}" if self.file and self.line else self.file
        text = f"{self.message}; {self.fix}" if self.fix else self.message
        return ": ".join(part for part in (origin, self.path, text) if part)


class ChartError(PerdureError):
    """A chart, or the functions bound to it, cannot be used.

    Attributes:
        problems: A `Problem` for each fault that was found.
    """

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(problems)
        super().__init__(self.problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return str(self.problems[0])
        return "\n  ".join([f"{len(self.problems)} problems:", *map(str, self.problems)])


class DataError(PerdureError, ValueError):
    """A value cannot be stored as JSON, is past a limit, or does not fit its model.

    Attributes:
        fields: For each part of the value that is at fault, its path and what is wrong with it, such as
            `{"lines[0].price": "Field required"}`. It is empty if the fault is not in one part.
    """

    def __init__(self, message: object = "", fields: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.fields = {path: reason for path, reason in (fields or {}).items() if path}


def path_text(keys: Iterable[Any], root: str = "") -> str:
    """Write a path as `a.b[0]['odd key']`."""
    parts = (f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]" for key in keys)
    return (root + "".join(parts)).removeprefix(".")


class UsageError(PerdureError):
    """A call cannot be carried out as it was made."""


class DeadLetterNotFoundError(UsageError):
    """No dead letter has this id. Callers catch `UsageError`; the class exists so that HTTP can answer 404."""


class TransitionError(PerdureError):
    """A guard, assignment or delay raised, so the transition did not happen."""


class LoopError(TransitionError):
    """Eventless transitions or raised events went on without settling."""


class SnapshotError(PerdureError):
    """A saved snapshot does not fit the chart."""


class MigrationError(SnapshotError):
    """A snapshot cannot be moved to another version of its chart.

    Attributes:
        reasons: A sentence for each obstacle.
    """

    def __init__(self, reasons: Iterable[str]) -> None:
        self.reasons = tuple(reasons)
        super().__init__(self.reasons)

    def __str__(self) -> str:
        return "; ".join(self.reasons)


class Failure(PerdureError):
    """A failure as data. Raise it from an action or actor to set `event.error` and to choose whether it is retried.

    Any other exception is retried. A host's `result` raises a `Failure` for an instance that has failed.

    Args:
        message: The chart's `event.error.message`.
        type: The chart's `event.error.type`. By default the name of the class.
        data: JSON data for `event.error.data`. Anything else becomes text.
        retry: Whether the work is tried again under its retry policy.
        retry_after: A duration or a time before which the work is not tried again. It then is, whatever `retry` says,
            and up to 100 such failures do not count against `max_retries`. Text may be a `Retry-After` header, so
            digits alone are seconds, while a number is milliseconds.

    Example:
        ```python
        raise perdure.Failure("the card was declined", "Declined", {"code": 51})
        ```
    """

    # A subclass may have an attribute `retry_after` that means something else.
    _retry_after: Any = None

    def __init__(
        self,
        message: str,
        type: str | None = None,
        data: Any = None,
        retry: bool = False,
        *,
        retry_after: int | float | str | timedelta | datetime | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.type = type or self.__class__.__name__
        self.data = data
        self.retry = retry
        self._retry_after = retry_after


RefusalKind = Literal["unknown", "state", "guard", "finished", "waiting", "stale"]


class Refusal(PerdureError):
    """Why an event is not taken. Raise it from a guard, which then counts as false with this as its reason.

    It is the `reason` of an ignored event's receipt and of what `can` answers, and a strict send raises it. Raised
    from anything but a guard, it is an exception like any other.

    Args:
        message: The reason, in words for the event's sender.

    Attributes:
        kind: `unknown` if the chart never takes the event, `state` if only other states do, `guard` if every guard
            was false, and `finished` if the instance has ended. A strict send is also refused where a plain one
            would be `waiting` or `stale`.
        guard: For the kind `guard`, that guard's name, or the text of an expression.
        event_type: The type of the event.
        state: The state in which it was refused.

    Example:
        ```python
        def within_authority(context, event):
            if context["amount"] > event["limit"]:
                raise perdure.Refusal("over your authority")
            return True
        ```
    """

    message: str = ""
    kind: RefusalKind = "guard"
    guard: str | None = None
    event_type: str | None = None
    state: str | None = None

    def __init__(self, message: str = "") -> None:
        super().__init__(message)
        self.message = message

    def __str__(self) -> str:
        return str(self.message) or super().__str__()


class InstanceNotFoundError(PerdureError, LookupError):
    """No instance has this id."""


class InstanceCancelledError(PerdureError):
    """The instance was stopped, so it has no result."""


class DurableExecutionCancelledError(InstanceCancelledError):
    """The machine of a durable execution was stopped."""


class DurableExecutionResumeError(UsageError):
    """`run()` was called on an execution that is not fresh."""


class UnsupportedOperationError(PerdureError):
    """The chart needs something that this host cannot do."""


class ResultTimeoutError(PerdureError, TimeoutError):
    """The instance had not finished when the wait for its result ended."""


class StoreError(PerdureError):
    """The database cannot be used."""


class ConflictError(StoreError):
    """The instance was not at the expected version, or it changed under the caller's own transaction."""


class KeyTakenError(ConflictError):
    """An instance would have taken a correlation key that another live instance has, so it was not changed.

    Attributes:
        instance_id: The instance that has the key.
    """

    def __init__(self, message: object = "", instance_id: str = "") -> None:
        super().__init__(message)
        self.instance_id = instance_id


class MissingExtraError(PerdureError, ImportError):
    """An optional dependency is not installed. The message says how to install it."""


@contextmanager
def extra(name: str) -> Iterator[None]:
    """Turn a failed import inside the block into a `MissingExtraError` that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        fix = f"run pip install '.[{name}]' in perdure's source, or add [{name}] to its wheel or URL"
        raise MissingExtraError(f"{error.name} is not installed; {fix}") from error
