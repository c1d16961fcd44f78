"""The engine, for async code. Writes wait on the shared commit queue, and so hold no thread; reads borrow one.

Those threads are the engine's own, because the application may fill the loop's default executor.
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from perdure.chart.durations import Duration
from perdure.chart.records import AnyEvent
from perdure.core.arguments import checks_arguments
from perdure.core.machine import Machine
from perdure.engine.arguments import SendOptions, instance_key
from perdure.engine.commit.requests import Request
from perdure.engine.engine import Engine
from perdure.engine.queries import results
from perdure.engine.queries.streams import Follower
from perdure.engine.records import Instance, Key, Receipt, StreamItem, StreamKind
from perdure.engine.store.lent import with_async
from perdure.engine.worker.event_loop import GuardedWait
from perdure.engine.worker.jobs import awaiting_result
from perdure.engine.worker.threads import Threads
from perdure.errors import UsageError
from perdure.processes import PerProcess, fulfil, start_thread

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


# Reads wait only for the database, so a few threads serve any number of them. Other calls may wait for anything.
_MAX_READERS = 16


def _in_thread(
    method: Callable[Concatenate[Engine, Arguments], Result], only_reads: bool = False
) -> Callable[Concatenate["AsyncEngine", Arguments], Coroutine[Any, Any, Result]]:
    @functools.wraps(method)
    async def call(self: "AsyncEngine", /, *args: Arguments.args, **options: Arguments.kwargs) -> Result:
        run: Callable[..., Result] = functools.partial(method, self._engine, *args, **options)
        if (connection := options.get("connection")) is not None:
            return await with_async(connection, lambda lent: run(connection=lent))
        return await (self._readers if only_reads else self._threads).get().run(run)

    return call


def _like(
    method: Callable[Concatenate[Engine, Arguments], None],
) -> Callable[[Callable[..., None]], Callable[Concatenate["AsyncEngine", Arguments], None]]:
    return functools.wraps(method, assigned=())


class _Waiters:
    """Wakes the loop once for a whole commit, not once for each request in it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.futures: dict[Request, asyncio.Future[None]] = {}
        self.done: list[Request] = []
        self.is_called = False

    def notice(self, request: Request) -> None:
        self.done.append(request)
        if not self.is_called:
            self.is_called = True
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits
                self.loop.call_soon_threadsafe(self.wake)

    def wake(self) -> None:
        self.is_called = False
        count = len(self.done)
        for request in self.done[:count]:
            future = self.futures.pop(request)
            if not future.done():
                future.set_result(None)
        del self.done[:count]


class AsyncEngine:
    """`Engine`, with the same options and with its calls as coroutines.

    Async functions run on the loop that calls `work`, and plain ones in threads. A `connection` may be an async
    one.
    """

    @_like(Engine.__init__)
    def __init__(self, *args: Any, **options: Any) -> None:
        self._engine = Engine(*args, **options)
        self._runtime = self._engine._runtime
        self._waiters: _Waiters | None = None
        self._threads = PerProcess(Threads)
        self._readers = PerProcess(functools.partial(Threads, _MAX_READERS))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.close()

    async def _one(self, request: Request, connection: Any) -> Any:
        if connection is not None:
            return await with_async(connection, lambda lent: self._runtime.one(request, lent))
        if request.key is not None:
            return await self._threads.get().run(lambda: self._runtime.one(request))
        loop, waiters, committer = asyncio.get_running_loop(), self._waiters, self._runtime.committer
        if waiters is None or waiters.loop is not loop:
            waiters = self._waiters = _Waiters(loop)
        future = waiters.futures[request] = loop.create_future()
        request.on_done, request.deadline, request.context = waiters.notice, committer.deadline(), copy_context()
        committer.post([request], is_urgent=True)
        await future
        return request.outcome()

    async def start(
        self, chart: str | Machine, id: str | None = None, input: Any = None, *, connection: Any = None
    ) -> Instance:
        """As `Engine.start`."""
        instance: Instance = await self._one(self._runtime.requests.start(chart, id, input), connection)
        return instance

    async def send(
        self,
        id: str | Key,
        event: AnyEvent,
        event_id: str | None = None,
        sequence_id: int | None = None,
        connection: Any = None,
        *,
        strict: bool = False,
        **options: Unpack[SendOptions],
    ) -> Receipt:
        """As `Engine.send`. A call that is cancelled may still be committed, so repeat it only with an `event_id`."""
        request = self._runtime.requests.post(False, id, event, event_id, sequence_id, strict=strict, **options)
        receipt: Receipt = await self._one(request, connection)
        return receipt

    async def enqueue(
        self,
        id: str | Key,
        event: AnyEvent,
        event_id: str | None = None,
        sequence_id: int | None = None,
        connection: Any = None,
        **options: Unpack[SendOptions],
    ) -> Receipt:
        """As `Engine.enqueue`."""
        request = self._runtime.requests.post(True, id, event, event_id, sequence_id, **options)
        receipt: Receipt = await self._one(request, connection)
        return receipt

    async def result(self, id: str, timeout: Duration | None = None) -> Any:
        """As `Engine.result`."""
        key = instance_key(id)
        with awaiting_result():
            for pause, patience in results.pauses(key, timeout):
                await asyncio.sleep(pause)
                output = await self._readers.get().run(functools.partial(results.look, self._runtime, key, patience))
                if output is not results.UNSETTLED:
                    return output

    @checks_arguments
    def stream(
        self,
        id: str,
        after: str | int | None = None,
        *,
        kinds: Iterable[StreamKind] | None = None,
        timeout: Duration | None = None,
    ) -> AsyncIterator[StreamItem]:
        """As `Engine.stream`, for `async for`."""
        follower = Follower(self._runtime, id, after, kinds, timeout)

        async def items() -> AsyncIterator[StreamItem]:
            for pause in follower.pauses():
                await asyncio.sleep(pause)
                for item in await self._readers.get().run(follower.read):
                    yield item

        return items()

    async def work(self, until_idle: bool = False) -> None:
        """As `Engine.work`. Cancelling it stops the worker with no grace; its own functions cannot, and call `stop`."""
        worker, ended = self._engine._create_worker(asyncio.get_running_loop()), Future[None]()
        # The worker exists now, so its thread has to run even if this call is cancelled. Nothing may cancel `ended`.
        run = functools.partial(fulfil, ended, worker.run, until_idle)
        waiting = GuardedWait()
        ended.add_done_callback(lambda _: waiting.end())
        if not start_thread("worker", run):
            worker.fail(UsageError("the worker cannot start a thread; this process has too many"))
            run()
        try:
            await waiting
        except asyncio.CancelledError:
            worker.stop(0)
            await asyncio.wait([asyncio.wrap_future(ended)])
            raise
        ended.result()

    async def stop(self, grace: Duration = "30s") -> None:
        """As `Engine.stop`."""
        await asyncio.sleep(0)  # a task that was just made for `work` has not begun yet
        worker = self._runtime.stop_worker(grace)
        if worker is not None and not worker.is_own_job():
            await self._threads.get().run(worker.await_end)

    async def close(self) -> None:
        """As `Engine.close`."""
        await self.stop()
        await self._threads.get().run(self._runtime.store.close)

    limits = _in_thread(Engine.limits, only_reads=True)
    workers = _in_thread(Engine.workers, only_reads=True)
    traffic = _in_thread(Engine.traffic, only_reads=True)
    can = _in_thread(Engine.can)
    send_many = _in_thread(Engine.send_many)
    get = _in_thread(Engine.get, only_reads=True)
    history = _in_thread(Engine.history, only_reads=True)
    snapshot_at = _in_thread(Engine.snapshot_at, only_reads=True)
    retry = _in_thread(Engine.retry)
    skip = _in_thread(Engine.skip)
    cancel = _in_thread(Engine.cancel)
    audit = _in_thread(Engine.audit, only_reads=True)
    dead_letters = _in_thread(Engine.dead_letters, only_reads=True)
    retry_dead_letter = _in_thread(Engine.retry_dead_letter)
    skip_dead_letter = _in_thread(Engine.skip_dead_letter)
    send_later = _in_thread(Engine.send_later)
    schedule = _in_thread(Engine.schedule)
    schedules = _in_thread(Engine.schedules, only_reads=True)
    unschedule = _in_thread(Engine.unschedule)
    retry_many = _in_thread(Engine.retry_many)
    cancel_many = _in_thread(Engine.cancel_many)
    pause = _in_thread(Engine.pause)
    resume = _in_thread(Engine.resume)
    edit = _in_thread(Engine.edit)
    rollback = _in_thread(Engine.rollback)
    migrate = _in_thread(Engine.migrate)
    verify = _in_thread(Engine.verify)
    rebuild = _in_thread(Engine.rebuild)
    fork = _in_thread(Engine.fork)
    purge = _in_thread(Engine.purge)
    trim = _in_thread(Engine.trim)
    erase = _in_thread(Engine.erase)
    reencrypt = _in_thread(Engine.reencrypt)
    export_to = _in_thread(Engine.export_to)
    import_from = _in_thread(Engine.import_from)
    count = _in_thread(Engine.count, only_reads=True)
    list = _in_thread(Engine.list, only_reads=True)
