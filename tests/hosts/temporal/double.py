"""Temporal in this process. Like the real one it passes only text, and loses activities and timers with their run.

It continues as new at nearly every chance, which the real server does once in thousands of events. It does not replay.
"""

import asyncio
import time
import uuid
from contextlib import suppress

from perdure import InstanceNotFoundError, Retry
from perdure.chart.data import dumps, loads
from perdure.hosts.temporal.execution import Execution
from perdure.hosts.temporal.services import Services
from perdure.hosts.temporal.state import State, bare_machine
from perdure.hosts.temporal.wire import output_of, pack
from tests.waiting import until


class Workflow:
    def __init__(self, host, id, state):
        self.host, self.id, self.runs, self.sent = host, id, 0, 0
        self.changed = asyncio.Event()
        self.begin(state)
        self.task = asyncio.create_task(self.run())

    def begin(self, state):
        self.run_id, self.history, self.activities, self.runs = uuid.uuid4().hex, 0, set(), self.runs + 1
        self.execution = Execution(state, self)

    async def run(self):
        while isinstance(ending := await self.execution.run(), str):
            assert not self.activities
            self.begin(ending)
        return ending

    async def execution_id(self):
        return self.run_id

    def began_as(self, execution):
        return False

    def has_room(self, largest):
        return self.sent < self.host.sends_per_task

    def now(self):
        return self.host.clock.now() if self.host.clock else time.time_ns() // 1_000_000

    def chance(self):
        return 0.5

    def fullness(self):
        return self.host.fullness(self)

    def warn(self, message, *arguments):
        self.host.warnings.append(message % arguments)

    async def wait(self, condition, until):
        if not condition():
            self.changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self.changed.wait(), until and (until - self.now()) / 1000)
        self.history, self.sent = self.history + 1, 0

    async def decide(self, request):
        self.sent += 1
        return loads(dumps(await self.host.services.decide(loads(dumps(request)))))

    def perform(self, job, request, lease, rank, ended):
        def done(task):
            self.activities.remove(task)
            ended({"unstarted": True} if task.cancelled() else loads(dumps(task.result())))
            self.changed.set()

        task = asyncio.create_task(self.host.services.perform(request))
        task.add_done_callback(done)
        self.activities.add(task)
        self.sent += 1
        self.host.most_pending = max(self.host.most_pending, len(self.activities))
        return task.cancel

    async def start_child(self, id, state, rank, lost):
        self.host.workflows[id] = Workflow(self.host, id, state)


class DoubleHost:
    def __init__(self, run, machines, deps=None, retry=None, lease="1s", on_emit=None, clock=None):
        self.run, self.machines, self.options = run, machines, (deps, retry or Retry(), lease, on_emit)
        self.workflows, self.warnings, self.most_pending, self.clock = {}, [], 0, clock
        self.fullness = lambda workflow: min(workflow.history, 1)
        self.sends_per_task = 50
        self.restart()

    def restart(self):
        self.services = Services(self.machines, self.signal, *self.options)

    async def signal(self, id, message):
        if id not in self.workflows:
            raise InstanceNotFoundError(f"no instance has the id {id!r}")
        workflow = self.workflows[id]
        if workflow.task.done():
            return False
        workflow.execution.receive(dumps(message))
        workflow.changed.set()
        return True

    def start(self, chart, id, input=None):
        async def start():
            if id not in self.workflows:
                self.workflows[id] = Workflow(self, id, pack(State(chart, input)))

        self.run(start())

    def send(self, id, event, event_id=None):
        return self.run(self.signal(id, {"event": event, "id": event_id}))

    def advance(self, milliseconds):
        async def advance():
            self.clock.advance(milliseconds)
            for workflow in self.workflows.values():
                workflow.changed.set()

        self.run(advance())

    def cancel(self, id):
        self.send(id, "xstate.stop")

    def describe(self, id):
        async def describe():
            return loads(dumps(self.workflows[id].execution.describe()))

        return self.run(describe())

    def snapshot(self, id):
        found = until(lambda: (found := self.describe(id))["snapshot"] and found)
        return bare_machine(found["definition"]).restore(found["snapshot"])

    def dead_letters(self, id):
        return self.describe(id)["dead_letters"]

    def result(self, id):
        until(self.workflows[id].task.done)
        return output_of(self.workflows[id].task.result())
