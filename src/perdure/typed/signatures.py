"""The shapes of users' functions, for type checkers.

A function takes the context and then the event, and may leave the event out or go on to ask for more by name. mypy
infers a lambda's parameters only from a union with one `Callable` in it, so the other shapes are protocols.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, TypedDict, TypeVar, TypeVarTuple

from perdure.chart.durations import Duration
from perdure.chart.retry import Backoff, Retry
from perdure.core.effect_info import EffectInfo

Context = TypeVar("Context")
Event = TypeVar("Event")
Result = TypeVar("Result")
# What a lambda takes after the context: the event, or nothing.
Rest = TypeVarTuple("Rest")

_Context = TypeVar("_Context", contravariant=True)
_Event = TypeVar("_Event", contravariant=True)
_Result = TypeVar("_Result", covariant=True)


class TakesContext(Protocol[_Context, _Result]):
    def __call__(self, context: _Context, /) -> _Result: ...


class TakesEvent(Protocol[_Context, _Event, _Result]):
    def __call__(self, context: _Context, event: _Event, /, *args: Any, **kwargs: Any) -> _Result: ...


class TakesNow(Protocol[_Context, _Result]):
    def __call__(self, context: _Context, /, now: Any, *args: Any, **kwargs: Any) -> _Result: ...


class TakesDeps(Protocol[_Context, _Result]):
    def __call__(self, context: _Context, /, deps: Any, *args: Any, **kwargs: Any) -> _Result: ...


class TakesId(Protocol[_Context, _Result]):
    def __call__(self, context: _Context, /, instance_id: str, *args: Any, **kwargs: Any) -> _Result: ...


TakesMore: TypeAlias = TakesNow[Context, Result] | TakesDeps[Context, Result] | TakesId[Context, Result]
Named: TypeAlias = TakesContext[Context, Result] | TakesMore[Context, Result]
# A function that runs inside a transition.
Function: TypeAlias = Callable[[Context, *Rest], Result] | Named[Context, Result] | TakesEvent[Context, Event, Result]
OfContext: TypeAlias = Callable[[Context], Result] | TakesMore[Context, Result]
# A function that runs after the transition is committed.
Effectful: TypeAlias = Function[Context, *Rest, object, Event] | TakesEvent[Context, EffectInfo, object]


class RetrySettings(TypedDict, total=False):
    """Some of the settings of `Retry`. The host's policy fills in the rest."""

    max_retries: int
    base_delay: Duration
    max_delay: Duration
    backoff: Backoff
    jitter: float
    timeout: Duration


class AttemptOptions(TypedDict, total=False):
    retry: bool | int | Retry | RetrySettings
    timeout: Duration


class InvokeOptions(AttemptOptions, total=False):
    id: str
    settle: bool
    description: str


class EachOptions(InvokeOptions, total=False):
    concurrency: int


class StateOptions(TypedDict, total=False):
    id: str
    tags: str | list[str]
    description: str
    meta: Any
