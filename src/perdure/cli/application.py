"""Finding the engine or machines that `--app` names."""

import asyncio
import inspect
import os
import pkgutil
import sys
import threading
import traceback
from collections.abc import Awaitable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import click

from perdure.chart.problems import suggest
from perdure.cli.options import given
from perdure.core.machine import Machine
from perdure.engine.async_engine import AsyncEngine
from perdure.engine.backend import Backend
from perdure.engine.engine import Engine
from perdure.errors import PerdureError

_MAX_WRAPPINGS = 5


@dataclass
class Application:
    """`loop` is where an async factory ran. Async functions must run there too, since they use what it made."""

    engine: Engine | None = None
    machines: list[Machine] = field(default_factory=list)
    loop: asyncio.AbstractEventLoop | None = None


class _LoopThread:
    """An event loop on a thread of its own, so that every command can stay plain code."""

    def __init__(self, stack: ExitStack) -> None:
        self.stack = stack
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self.loop, ended = runner.get_loop(), asyncio.Event()

        def run() -> None:
            with runner:
                runner.run(ended.wait())

        thread = threading.Thread(target=run, name="perdure-app", daemon=True)
        thread.start()
        stack.callback(thread.join, 5)
        stack.callback(self.loop.call_soon_threadsafe, ended.set)

    def enter(self, given: AbstractAsyncContextManager[Any] | Awaitable[Any]) -> Any:
        """The value of a manager or an awaitable. One task enters and leaves a manager, as task groups require."""
        entered: Future[Any] = Future()
        leave = asyncio.Event()

        async def hold() -> None:
            try:
                async with AsyncExitStack() as stack:
                    step = stack.enter_async_context(given) if isinstance(given, AbstractAsyncContextManager) else given
                    entered.set_result(await step)
                    await leave.wait()
            except Exception as error:
                if entered.done():
                    raise
                entered.set_exception(error)

        held = asyncio.run_coroutine_threadsafe(hold(), self.loop)
        value = entered.result()
        self.stack.callback(held.result)
        self.stack.callback(self.loop.call_soon_threadsafe, leave.set)
        return value


def imported(target: str, option: str) -> Any:
    def refusal(message: str) -> click.BadParameter:
        return click.BadParameter(message, param_hint=option)

    module_name, _, name = target.partition(":")
    if module_name.endswith(".py") or not all(part.isidentifier() for part in f"{module_name}.{name}".split(".")):
        raise refusal(f"write module:name, such as 'shop.orders:engine', not {target!r}")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise refusal(f"there is no module {module_name!r} here or on Python's path") from None
    try:
        return pkgutil.resolve_name(target)
    except AttributeError:
        near = suggest(name, vars(module))
        raise refusal(f"{module_name!r} has no {name!r}" + (f"; {near}" if near else "")) from None


def _unwrapped(target: str, stack: ExitStack) -> Application:
    value, background = imported(target, "--app"), None
    for _ in range(_MAX_WRAPPINGS):
        loop = background.loop if background else None
        if isinstance(value, Engine | AsyncEngine):
            engine = Backend(value).engine
            return Application(engine, list(Backend(engine).charts.values()), loop)
        members = list(value.values()) if isinstance(value, Mapping) else value
        members = members if isinstance(members, list | tuple | set | frozenset) else [members]
        if members and all(isinstance(each, Machine) for each in members):
            return Application(None, list(members), loop)
        if isinstance(value, AbstractContextManager):
            value = stack.enter_context(value)
        elif isinstance(value, AbstractAsyncContextManager) or inspect.isawaitable(value):
            background = background or _LoopThread(stack)
            value = background.enter(value)
        elif callable(value):
            value = value()
        else:
            break
    message = f"{target!r} gives a value of type {type(value).__name__}, not an engine or machines"
    raise click.BadParameter(message, param_hint="--app")


@contextmanager
def loading(target: str | None) -> Iterator[None]:
    try:
        yield
    except (PerdureError, click.ClickException):
        raise
    except Exception as error:
        # The fault is in the application, so its author needs the traceback.
        trace = "".join(traceback.format_exception(error)).rstrip()
        raise click.ClickException(f"loading {target!r} failed\n{trace}") from None


@contextmanager
def application() -> Iterator[Application]:
    """What `--app` names, which is empty without that option."""
    target = given("app")
    with ExitStack() as stack:
        with loading(target):
            found = Application() if target is None else _unwrapped(target, stack)
        yield found
