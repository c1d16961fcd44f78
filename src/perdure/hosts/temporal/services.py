"""The side of a worker that has the user's functions. Every answer is data, failures included."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from perdure.chart.data import loads
from perdure.chart.durations import Duration, milliseconds
from perdure.chart.problems import choices
from perdure.chart.retry import Retry
from perdure.core.calling import Callee, failure_data
from perdure.core.definitions import binding_problems, from_definition, refuse_unfit
from perdure.core.effect_info import NoSteps, attempt_info
from perdure.core.effects import Action, Emit, StartActor
from perdure.core.machine import Machine
from perdure.durable.answers import ask
from perdure.errors import ChartError, InstanceNotFoundError, TransitionError, UsageError
from perdure.hosts.attempts import Attempt
from perdure.hosts.common import in_thread
from perdure.hosts.temporal.state import MAX_PAYLOAD, Data, Setup, bare_machine
from perdure.hosts.temporal.wire import encode_outcome, fitting_error, payload

# Signals an instance and says whether it is still running. Raises `InstanceNotFoundError` if there is none.
Signal = Callable[[str, Data], Awaitable[bool]]


def _largest(request: Data) -> int:
    return int(request.get("largest", MAX_PAYLOAD))


class Services:
    def __init__(
        self,
        machines: Iterable[Machine],
        signal: Signal,
        deps: Any,
        retry: Retry,
        lease: Duration,
        on_emit: Callable[..., Any] | None,
    ) -> None:
        self.current = refuse_unfit(machines)
        self.known = {machine.hash: machine for machine in self.current.values()}
        self.signal, self.deps, self.lease = signal, deps, milliseconds(lease)
        if self.lease < 1000:
            raise UsageError("lease must be at least a second")
        self.on_emit = Callee(on_emit or (lambda event: None))
        self.retry = asdict(retry)
        for name in ("base_delay", "max_delay", "timeout"):
            if self.retry[name] is not None:
                self.retry[name] = milliseconds(self.retry[name])

    def _machine(self, chart: str, definition: str | None) -> Machine:
        """An older definition is bound to the deployed functions of the same names. Raises if some are missing."""
        if chart not in self.current and definition is None:
            raise UsageError(f"the worker has no chart {chart!r}; {choices(chart, self.current) or 'add it'}")
        if definition is None:
            return self.current[chart]
        bare = bare_machine(definition)
        if bare.hash not in self.known:
            machine = from_definition(definition, self._machine(bare.whole.id, None).whole)
            if problems := binding_problems(machine):
                raise ChartError(problems)
            self.known[bare.hash] = machine
        return self.known[bare.hash]

    async def decide(self, request: Data) -> Data:
        if request["do"] == "nothing":
            return {}
        try:
            machine = self._machine(request["chart"], request["definition"])
        except (UsageError, ChartError) as error:
            return {"unserved": str(error)}
        if request["do"] == "ask":
            answer: Data = await in_thread(lambda: self._ask(machine, request))
            return answer
        children = {src: child.id for src in machine.program.compiled.actors if (child := machine.child(src))}
        setup = Setup(self.retry, self.lease, children, machine.context_model is not None, _largest(request))
        return {"definition": machine.definition, **setup.to_json()}

    def _ask(self, machine: Machine, request: Data) -> Data:
        try:
            snapshot = machine.restore(request["snapshot"]) if request["snapshot"] else None
            record = ask(machine, snapshot, request["given"], request["now"], self.deps, request.get("instance"))
            payload(record, "what the chart's functions answered", _largest(request))
        except Exception as error:  # a model's validator may raise anything
            return {
                "error": fitting_error(failure_data(error), _largest(request)),
                "retry": isinstance(error, TransitionError),
            }
        return record

    async def perform(self, text: str, losses: int = 0) -> Data:
        """Make one attempt at a job. When it is cancelled, it answers `cancelled`."""
        job = loads(text)
        if "to" in job:
            return await self._deliver(job)
        if job["hash"] not in self.known and "definition" not in job:
            return {"unknown": True}
        try:
            machine = self.known.get(job["hash"]) or self._machine("", job["definition"])
        except (UsageError, ChartError) as error:
            return {"unserved": str(error)}
        effect = machine.restore_effect(job["effect"])
        if isinstance(effect, Emit):
            effect = Action("emit", [effect.event], {}, {}, effect.event, callee=self.on_emit)
        assert isinstance(effect, Action | StartActor)
        if isinstance(effect, StartActor):
            effect.settle = job.get("settle", False)
        number = job.get("failures", 0) + job.get("postponements", 0) + losses + 1
        effect.deps, info = (
            self.deps,
            attempt_info(NoSteps(), job["id"], job["key"], number, job["instance"], "stopped" in job),
        )
        attempt = Attempt(effect, info, None if job["timeout"] is None else milliseconds(job["timeout"]))
        while True:
            # Cancelling the activity stops the attempt. The workflow still waits for its answer.
            with suppress(asyncio.CancelledError):
                return encode_outcome(await attempt.outcome(), _largest(job))

    async def _deliver(self, job: Data) -> Data:
        try:
            return {"output": await self.signal(job["to"], job["message"])}
        except InstanceNotFoundError as error:
            return {"error": failure_data(error), "retry": True} if job.get("must_exist") else {"output": False}
