"""Playing stories on a real Temporal server."""

import asyncio
import time

from temporalio.client import Client

import perdure
from perdure.hosts.temporal import MachineClient, create_worker
from tests.compatibility.hosts.charts import MACHINES, RETRY
from tests.compatibility.hosts.stories import ending_of
from tests.compatibility.hosts.world import on_emit

# Histories hold these names, so they are written out here.
WORKFLOW, SEND, PERFORM = "perdure.machine", "perdure.send", "perdure.perform"
QUEUE = "charts"


async def eventually(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (await found if asyncio.iscoroutine(found := condition()) else found):
        assert time.monotonic() < deadline, f"the condition did not hold within {timeout} seconds"
        await asyncio.sleep(0.05)


class Stage:
    def __init__(self, client, worlds, queue):
        self.client, self.worlds, self.queue = client, worlds, queue
        self.instances = MachineClient(client, task_queue=queue)

    @classmethod
    async def connect(cls, address, worlds, queue=QUEUE):
        # The default identity holds the machine's name.
        return cls(await Client.connect(address, identity="worker"), worlds, queue)

    def worker(self, machines=None, **options):
        settings = {"deps": self.worlds, "retry": RETRY, "lease": "10s", "on_emit": on_emit, **options}
        return create_worker(self.client, task_queue=self.queue, machines=machines or MACHINES.values(), **settings)

    async def play(self, name, steps):
        for step in steps:
            await self._do(name, step)

    async def _do(self, name, step):
        match step:
            case "start", chart, id, input:
                await self.instances.start(chart, id, input)
            case "send", event, event_id, to:
                await self.instances.send(to or name, event, event_id)
            case "called", *labels:
                await eventually(lambda: self.worlds[name].has_seen(*labels))
            case "in", state:
                await eventually(lambda: self._is_in(name, state))
            case ("open",):
                self.worlds[name].gate.set()

    async def _is_in(self, id, state):
        return (await self.instances.snapshot(id)).state == state

    async def ending(self, id):
        try:
            return await self.instances.result(id, "60s")
        except perdure.PerdureError as error:
            return ending_of(error)

    async def runs(self, id):
        """The histories of an instance's runs, from the first."""
        info = (await self.client.get_workflow_handle(id).describe()).raw_description.workflow_execution_info
        run, histories = info.first_run_id, []
        while run:
            histories.append(await self.client.get_workflow_handle(id, run_id=run).fetch_history())
            run = histories[-1].events[-1].workflow_execution_continued_as_new_event_attributes.new_execution_run_id
        return histories

    async def family(self, ids, to_the_end=False):
        """These instances and their descendants."""
        found = list(ids)
        for id in found:
            if to_the_end:
                await self.ending(id)
            for run in await self.runs(id):
                started = (each.child_workflow_execution_started_event_attributes for each in run.events)
                found += [child for each in started if (child := each.workflow_execution.workflow_id)]
        return found
