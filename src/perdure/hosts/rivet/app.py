"""The endpoint that the actor calls, as an ASGI app."""

import asyncio
import hmac
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping, MutableMapping
from importlib.resources import files
from typing import Any

from perdure.chart.data import dumps
from perdure.chart.retry import Retry
from perdure.core.arguments import checks_arguments
from perdure.core.machine import Machine
from perdure.errors import PerdureError, UsageError
from perdure.hosts.rivet.adapter import create_adapter
from perdure.hosts.rivet.context import Workflow
from perdure.logs import logger, one_line

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

MAX_REQUEST = 8 << 20
# Node and proxies give up on a response that stays silent, and JSON may begin with spaces.
HEARTBEAT_SECONDS = 20


def actor_source() -> str:
    """Give the JavaScript module of the actor.

    Returns:
        The module's text. Save it where Node finds `rivetkit`, and again after each upgrade of perdure.
    """
    return files("perdure.hosts.rivet").joinpath("actor.mjs").read_text(encoding="utf-8")


def checked_token(token: str) -> str:
    if not (isinstance(token, str) and len(token) >= 16 and all("!" <= character <= "~" for character in token)):
        raise UsageError("the token must be 16 or more ASCII characters without spaces; try secrets.token_urlsafe()")
    return token


@checks_arguments
def create_app(
    machines: Iterable[Machine],
    *,
    token: str,
    deps: Any = None,
    retry: Retry | None = None,
    workflows: Mapping[str, Workflow] | None = None,
) -> Callable[[Message, Receive, Send], Awaitable[None]]:
    """Make the ASGI app that Rivet's actor calls for every transition and function.

    Args:
        machines: The machines to run. Their children are included.
        token: The secret that a caller has to show: 16 or more ASCII characters without spaces.
        deps: What functions get as their `deps` parameter.
        retry: The policy for whatever has no `retry` in its chart. The default is `Retry()`.
        workflows: By a chart's id, an async function of `(context, input)` that runs its new instances, usually with
            `create_durable`. What it returns is the instance's result.

    Returns:
        An app that keeps nothing between calls, so it can be restarted or run several times.

    Raises:
        ChartError: A name in a chart has no function, or one that does not fit.
        UsageError: The token is too weak, a workflow cannot be called, or two different charts have one id.

    Example:
        ```python
        app = rivet.create_app([machine], token=os.environ["PERDURE_TOKEN"])
        ```
    """
    expected = f"Bearer {checked_token(token)}".encode()
    adapter = create_adapter(machines, deps=deps, retry=retry, workflows=workflows)
    operations: dict[str, Callable[..., Awaitable[dict[str, Any]]]] = {"turn": adapter.turn, "run": adapter.run}

    async def app(scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        if not hmac.compare_digest(dict(scope["headers"]).get(b"authorization", b""), expected):
            return await _refuse(send, 401, "the token is wrong")
        name = scope["path"].rpartition("/")[2]
        if scope["method"] != "POST" or name not in operations:
            return await _refuse(send, 404, "only POST to turn and run is served")
        body, more = bytearray(), True
        while more:
            part = await receive()
            body += part.get("body", b"")
            more = part.get("more_body", False)
            if len(body) > MAX_REQUEST:
                return await _refuse(send, 413, f"a request may take {MAX_REQUEST >> 20} MiB")
        try:
            work = asyncio.ensure_future(operations[name](**json.loads(body)))
        except (ValueError, TypeError, RecursionError):
            return await _refuse(send, 400, f"this is not the JSON that {name} takes")
        await _answer(work, receive, send, stops_with_request=name == "run")

    return app


async def _answer(work: "asyncio.Future[Any]", receive: Receive, send: Send, stops_with_request: bool) -> None:
    gone = asyncio.ensure_future(receive())
    try:
        await _begin(send, 200)
        watched = [work, gone] if stops_with_request else [work]
        while not (await asyncio.wait(watched, timeout=HEARTBEAT_SECONDS, return_when=asyncio.FIRST_COMPLETED))[0]:
            await send({"type": "http.response.body", "body": b" ", "more_body": True})
        if not work.done():
            return
        try:
            answer = work.result()
        except Exception as error:
            answer = {"error": one_line(f"{type(error).__name__}: {error}")}
            logger.error(
                "Rivet has to repeat a step: %s", answer["error"], exc_info=not isinstance(error, PerdureError)
            )
        await send({"type": "http.response.body", "body": dumps(answer).encode()})
    finally:
        gone.cancel()
        work.cancel()


async def _begin(send: Send, status: int) -> None:
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", b"application/json")]})
    await send({"type": "http.response.body", "body": b" ", "more_body": True})


async def _refuse(send: Send, status: int, reason: str) -> None:
    await _begin(send, status)
    await send({"type": "http.response.body", "body": dumps({"error": reason}).encode()})
