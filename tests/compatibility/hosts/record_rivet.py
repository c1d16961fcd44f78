"""`python -m tests.compatibility.hosts.record_rivet NUMBER` adds a format's recordings from real rivetkit.

A recording is a log of what the client delivered, what the actors asked and were answered, and what was called.
"""

import asyncio
import itertools
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import perdure
from perdure.hosts import rivet
from perdure.hosts.turns.wire import key_of
from tests.compatibility.hosts.charts import MACHINES, RETRY
from tests.compatibility.hosts.fixtures import keep
from tests.compatibility.hosts.stories import STORIES, ending_of
from tests.compatibility.hosts.world import REQUEST, World
from tests.hosts.rivet.rig import TOKEN, Rivet
from tests.waiting import until


class LoggedWorld(World):
    def __init__(self, log):
        super().__init__(charging=0.3)
        self.log = log

    def add(self, call):
        super().add(call)
        self.log.append({"call": call, "in": REQUEST.get()})


class Recorder(rivet.Client):
    def __init__(self, server, name):
        self.name, self.log, self.numbers, self.ended = name, [], itertools.count(), {}
        self.world, self.step, self.loop = LoggedWorld(self.log), 0, None
        self.app = rivet.create_app(MACHINES.values(), token=TOKEN, deps={name: self.world}, retry=RETRY)
        server.endpoint.apps[name] = self.serve
        super().__init__(server.url, MACHINES.values(), token=TOKEN, scope=name)

    def _call(self, id, action, args, creates):
        if action == "deliver":
            delivery = {"key": key_of(id), "queue": args[0], "message": args[1], "creates": creates}
            self.log.append({"step": self.step, "delivery": delivery, "at": time.time_ns() // 1_000_000})
        return super()._call(id, action, args, creates)

    async def serve(self, scope, receive, send):
        request, self.loop = bytearray(), asyncio.get_running_loop()
        REQUEST.set(number := next(self.numbers))

        async def listen():
            request.extend((part := await receive()).get("body", b""))
            return part

        async def tell(part):
            if part.get("body", b"").strip():
                asked, answer = json.loads(request), json.loads(part["body"])
                key, operation = key_of(json.loads(answer.get("state") or asked["state"])["id"]), scope["path"]
                entry = {"number": number, "key": key, "operation": operation.rpartition("/")[2]}
                self.log.append({**entry, "request": asked, "answer": answer, "at": time.time_ns() // 1_000_000})
                self.ended[key] = answer.get("ended", self.ended.get(key))
            await send(part)

        await self.app(scope, listen, tell)

    def do(self, step):
        match step:
            case "start", chart, id, input:
                self.start(chart, id, input)
            case "send", event, event_id, to:
                self.send(to or self.name, event, event_id)
            case "called", *labels:
                until(lambda: self.world.has_seen(*labels), 90)
            case "in", state:
                until(lambda: self.snapshot(self.name).state == state, 90)
            case ("open",):
                self.log.append({"step": self.step})
                self.loop.call_soon_threadsafe(self.world.gate.set)

    def record(self):
        steps, expected = STORIES[self.name]
        for self.step, step in enumerate(steps):
            self.do(step)
        try:
            ending = self.result(self.name, "90s")
        except perdure.PerdureError as error:
            ending = ending_of(error)
        assert repr(ending) == repr(expected), (self.name, ending)
        until(lambda: all(self.ended.values()), 90)
        return self.log


def record():
    with tempfile.TemporaryDirectory() as folder:
        server = Rivet(Path(folder))
        server.endpoint.start()
        try:
            server.start()
            with ThreadPoolExecutor(6) as pool:
                logs = pool.map(lambda name: Recorder(server, name).record(), STORIES)
                return dict(zip(STORIES, logs, strict=True))
        finally:
            server.kill()
            server.endpoint.stop()


if __name__ == "__main__":
    keep(sys.argv[1], "rivet", record)
