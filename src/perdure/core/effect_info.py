"""What a running function knows of its attempt, and the steps and progress that it records."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import astuple, dataclass
from hashlib import sha256
from typing import Any, TypeVar, overload

from perdure.chart.data import MAX_NAME_LENGTH, dumps, is_unicode, loads, output_data
from perdure.chart.records import as_text, from_data, readable
from perdure.core.calling import Callee
from perdure.errors import ConflictError, DataError, Failure, UnsupportedOperationError, UsageError

Result = TypeVar("Result")


class StepStore:
    """Where a host keeps one effect's steps and progress, as JSON text. This one keeps them in memory."""

    def __init__(self, on_progress: Callable[[str], object] = len) -> None:
        self.results: dict[str, str] = {}
        self.last: str | None = None
        self.on_progress = on_progress

    def find(self, name: str) -> str | None:
        """It is asked before each step, and raises if the step must not begin."""
        return self.results.get(name)

    def save(self, name: str, result: str) -> None:
        self.results[name] = result

    def report(self, progress: str) -> None:
        self.last = progress
        self.on_progress(progress)

    def last_progress(self) -> str | None:
        return self.last

    async def off_loop(self, call: Callable[[], Result]) -> Result:
        """Make a call of `find` or `save` without blocking the event loop."""
        return call()


class NoSteps(StepStore):
    """For where nothing outlasts an attempt. Running a step again unasked would break what `step` promises."""

    def find(self, name: str) -> str | None:
        raise UnsupportedOperationError(
            f"the step {name!r} cannot be stored here; only the engine and the simulator keep steps, and only in "
            "the function's own process. Make it a state of the chart"
        )


class _Attempt:
    """These are no fields, so that an `EffectInfo` is still plain data to `asdict`, to a log and to a model."""

    __slots__ = ("_begun", "_store")  # They are not in `vars` either.
    _store: StepStore
    _begun: set[str]


@dataclass
class EffectInfo(_Attempt):
    """What an action or invoked function is given if it has a parameter named `effect`.

    One that you make yourself, to test a function, keeps its steps and progress in memory.

    Attributes:
        id: `i:j` for effect `j` of transition `i`. It is the same in every attempt.
        idempotency_key: The same in every attempt, and unique to this effect of this instance.
        attempt: The number of this attempt, from 1.
        instance_id: The id of the instance.
        cancelled: Turns true when the work is no longer wanted. A long plain function should check it and return.

    Example:
        ```python
        def charge(input, effect):
            return bank.charge(input["cents"], idempotency_key=effect.idempotency_key)
        ```
    """

    id: str
    idempotency_key: str
    attempt: int = 1
    instance_id: str | None = None
    cancelled: bool = False

    def __post_init__(self) -> None:
        self._store, self._begun = StepStore(), set()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy for another process leaves the host behind."""
        return attempt_info, (NoSteps(), *astuple(self))

    def step(self, name: str, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
        """Call a function and store its result, unless an earlier attempt has stored one under this name.

        Args:
            name: What the step is found by. Each step of a function needs its own.
            function: A plain function. If it has a parameter `effect`, that gets the step's own idempotency key.
            *args: Its arguments.
            **kwargs: Its keyword arguments.

        Returns:
            The stored result, read as the function's return annotation says, or else as JSON data.

        Raises:
            UsageError: This attempt has used the name already, or the function is async.
            ConflictError: The attempt is `cancelled`, or has lost its lease.
            Failure: The result cannot be stored. It is not retried, since the step has run.
            UnsupportedOperationError: This host keeps no steps.

        Example:
            ```python
            path = effect.step("download", download, input["url"])
            ```
        """
        with _Step(self, name, function) as step:
            value: Result
            if (found := self._store.find(step.path)) is not None:
                value = step.value_of(found)
            elif inspect.isawaitable(result := step.call(args, kwargs)):
                getattr(result, "close", bool)()
                raise UsageError(f"the step {step.path!r} is async; write await effect.astep(...)")
            else:
                text, value = step.stored(result)
                self._store.save(step.path, text)
            return value

    @overload
    async def astep(
        self, name: str, function: Callable[..., Awaitable[Result]], /, *args: Any, **kwargs: Any
    ) -> Result: ...
    @overload
    async def astep(self, name: str, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result: ...
    async def astep(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """As `step`, for async code. The function may be async, and a plain one is called in a thread."""
        from asyncio import to_thread  # `import perdure` does without asyncio.

        store = self._store
        with _Step(self, name, function) as step:
            if (found := await store.off_loop(lambda: store.find(step.path))) is not None:
                return step.value_of(found)
            result = step.call(args, kwargs) if step.callee.is_async else await to_thread(step.call, args, kwargs)
            text, value = step.stored(await result if inspect.isawaitable(result) else result)
            await store.off_loop(lambda: store.save(step.path, text))
            return value

    def progress(self, data: Any) -> None:
        """Tell the readers of `Engine.stream` something, such as a token. It returns before that is stored.

        It does nothing once the attempt is `cancelled`.

        Args:
            data: JSON data or a model, of up to 1 MiB. It is no event of the chart, and stays out of the journal.

        Raises:
            DataError: It is not JSON data.
            StoreError: Earlier progress has filled the buffer, and the database has not taken it in time.
        """
        text = dumps(output_data(data, "progress"))
        if not self.cancelled:
            self._store.report(text)

    @property
    def last_progress(self) -> Any:
        """The last progress of this attempt, or else the last that an earlier attempt had stored, or else `None`."""
        return loads(self._store.last_progress() or "null")


def attempt_info(store: StepStore, *fields: Any) -> EffectInfo:
    """The `EffectInfo` with these fields, for a host to give to a function."""
    info = EffectInfo(*fields)
    info._store = store
    return info


class _StepInfo(EffectInfo):
    """What a step's own function is given. Its steps have names under that step's."""

    def __init__(self, outer: EffectInfo, name: str, path: str) -> None:
        self.id, self.attempt, self.instance_id = outer.id, outer.attempt, outer.instance_id
        # A name may have any characters, and a key often goes into a header.
        self.idempotency_key = f"{outer.idempotency_key}:{sha256(name.encode()).hexdigest()[:16]}"
        self._store, self._begun, self._outer, self._path = outer._store, set(), outer, path

    @property
    def cancelled(self) -> bool:  # type: ignore[override]
        return self._outer.cancelled


class _Step:
    """One use of a step's name. If the block raises, the name may be used again."""

    def __init__(self, info: EffectInfo, name: Any, function: Callable[..., Any]) -> None:
        self.info, self.name = info, as_text(name)
        if not (isinstance(self.name, str) and 0 < len(self.name) <= MAX_NAME_LENGTH and is_unicode(self.name)):
            raise UsageError(f"a step's name must be text of 1 to {MAX_NAME_LENGTH} characters, not {name!r:.60}")
        if not callable(function):
            raise UsageError(f"the step {self.name!r} needs a function and then its arguments, not a call's result")
        self.path: str = f"{info._path} > {self.name}" if isinstance(info, _StepInfo) else self.name
        self.callee = Callee(function)
        self.returns = function if isinstance(function, type) else self.callee.annotations.get("return")

    def __enter__(self) -> "_Step":
        if self.info.cancelled:
            raise ConflictError(f"the step {self.path!r} was not begun, since its work is no longer wanted")
        # In a loop, the second use would otherwise get the first one's result and silently not run.
        if self.name in self.info._begun:
            raise UsageError(f"the step {self.path!r} has run in this attempt; give each step a name of its own")
        self.info._begun.add(self.name)
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        if error is not None:
            self.info._begun.discard(self.name)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        callee, own = self.callee, _StepInfo(self.info, self.name, self.path)
        for name in callee.signature.parameters.keys() - kwargs.keys():
            if name == "effect" or callee.annotations.get(name) is EffectInfo:
                if name not in callee.positional[: len(args)]:
                    kwargs = {name: own, **kwargs}
                elif not isinstance(args[position := callee.positional.index(name)], EffectInfo):
                    inserted = (*args[:position], own, *args[position:])
                    with suppress(TypeError):  # Then the caller has given a value for it.
                        callee.signature.bind(*inserted, **kwargs)
                        args = inserted
        return callee.function(*args, **kwargs)

    def stored(self, result: Any) -> tuple[str, Any]:
        """The text to store, and its value. The first attempt reads its result back too, so that all see the same."""
        try:
            text = dumps(output_data(result, f"the result of the step {self.path!r}", self.returns))
            return text, self.value_of(text)
        except DataError as error:
            raise Failure(str(error), "DataError") from error

    def value_of(self, text: str) -> Any:
        data, declared = loads(text), readable(self.returns)
        return data if declared is None else from_data(declared, data, f"the result of the step {self.path!r}")
