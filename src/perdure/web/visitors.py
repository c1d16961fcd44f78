"""Who is making a request, and whether they may write, as far as the application around us can say."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import HTTPConnection, Request

Answer = TypeVar("Answer")
Question = Callable[[Request], Answer | Awaitable[Answer]]

_KEY = "perdure.visitor"


@dataclass(frozen=True, slots=True)
class Visitor:
    # Whether they may see the instances.
    is_admitted: bool = False
    name: str | None = None
    may_write: bool = False
    # Whether they came through the inspector's login.
    has_session: bool = False


async def ask(question: Question[Answer], request: Request) -> Answer:
    """A plain function may use a database, so it gets a thread."""
    answer = await run_in_threadpool(question, request)
    return await answer if inspect.isawaitable(answer) else answer


def admit(request: HTTPConnection, visitor: Visitor) -> None:
    request.scope[_KEY] = visitor


def visitor_of(request: HTTPConnection) -> Visitor:
    visitor: Visitor = request.scope.get(_KEY, Visitor())
    return visitor
