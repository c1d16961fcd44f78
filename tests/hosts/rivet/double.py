"""The actor's side without Node: the same turns, queues and jobs, in memory, over `create_adapter`."""

import asyncio
import threading
import time
from contextlib import contextmanager, suppress

from perdure.hosts import rivet
from perdure.hosts.turns.wire import key_of
from tests.hosts.rivet.rig import TOKEN, PatientClient


class Actor:
    def __init__(self, host, begun):
        self.host, self.begun = host, begun
        self.state, self.ended = None, False
        self.queue, self.taken, self.jobs = [], set(), {}
        self.arrived = asyncio.Event()
        self.workflow = asyncio.create_task(self.run())

    def enqueue(self, queue, message):
        self.queue.append({"queue": queue, "at": self.host.now(), "id": None, **message})
        self.arrived.set()

    async def wait(self, due):
        """This may return early. The time is the host's clock, from which the loop's can differ."""
        self.arrived.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(None if due is None else (due - self.host.now()) / 1000):
                await self.arrived.wait()

    async def receive(self, queues, due):
        while not (found := next((each for each in self.queue if each["queue"] in queues), None)):
            await self.wait(due)
            if due is not None and due <= self.host.now():
                self.enqueue("results", {"text": "{}"})
        self.queue.remove(found)
        return found

    async def run(self):
        answer = {"queues": ["inbox"], "due": None}
        while True:
            message = await self.receive(answer["queues"], answer["due"]) if answer["queues"] else None
            if not message:
                while (answer["due"] or 0) > self.host.now():
                    await self.wait(answer["due"])
            elif message["id"] in self.taken:
                message = None
            elif message["id"]:
                self.taken.add(message["id"])
            answer = await self.host.adapter.turn(self.state, message, self.host.now())
            if (post := answer.get("post")) and self.host.deliver(**post) in ("missing", "occupied"):
                answer = await self.host.adapter.turn(self.state, message, self.host.now(), missing=True)
            self.state, self.ended = answer["state"], answer["ended"]
            for job in self.jobs.keys() - answer["jobs"]:
                self.jobs.pop(job).cancel()
            for job in answer["jobs"]:
                if job not in self.jobs:
                    self.jobs[job] = asyncio.create_task(self.attend(self.state, job))
            await asyncio.sleep(0)

    async def attend(self, state, job):
        self.enqueue("results", await self.host.adapter.run(state, job))


class DoubleHost(PatientClient):
    """The real client, with its requests answered in this process."""

    def __init__(self, loop, machines, deps, retry, clock, workflows=None):
        super().__init__("http://127.0.0.1:1", machines, token=TOKEN)
        self.loop, self.actors, self.clock = loop, {}, clock
        self.make_adapter = lambda: rivet.create_adapter(machines, deps=deps, retry=retry, workflows=workflows)
        self.restart()

    def now(self):
        return self.clock.now() if self.clock else time.time_ns() // 1_000_000

    def advance(self, milliseconds):
        self.clock.advance(milliseconds)
        for actor in self.actors.values():
            self.loop.call_soon_threadsafe(actor.arrived.set)

    def restart(self):
        self.adapter = self.make_adapter()

    def deliver(self, key, queue, message, creates):
        if key in self.actors and creates:
            return "duplicate" if self.actors[key].begun == message["id"] else "occupied"
        if creates:
            self.actors[key] = Actor(self, message["id"])
        if key not in self.actors:
            return "missing"
        if self.actors[key].ended:
            return "duplicate" if message["id"] in self.actors[key].taken else "ended"
        self.actors[key].enqueue(queue, message)
        return "accepted"

    def read(self, key):
        if not (actor := self.actors.get(key)):
            return {"begun": False}
        if actor.workflow.done():
            actor.workflow.result()
        return {"begun": True, "text": actor.state, "ended": actor.ended}

    def _call(self, id, action, args, creates):
        async def call():
            return getattr(self, action)(key_of(id), *args)

        return asyncio.run_coroutine_threadsafe(call(), self.loop).result()


@contextmanager
def open_double(machines, deps=None, retry=None, clock=None, workflows=None):
    loop, closed = asyncio.new_event_loop(), asyncio.Event()

    def serve():
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(closed.wait())

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield DoubleHost(loop, machines, deps, retry, clock, workflows)
    finally:
        loop.call_soon_threadsafe(closed.set)
        thread.join(30)
