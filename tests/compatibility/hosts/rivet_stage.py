"""The first release's actor, in memory and on a clock that leaps. It takes up a recorded log at any point."""

import asyncio
import itertools
import json
from dataclasses import dataclass, field

import perdure
from perdure.hosts import rivet
from tests.compatibility.hosts.charts import A_WHILE, MACHINES, RETRY
from tests.compatibility.hosts.stories import OPEN, STORIES, ending_of
from tests.compatibility.hosts.world import REQUEST, Call, World

TOKEN = "a-token-for-these-tests"


def emitted(key, answer):
    return [Call(key, "emit", json.loads(answer["emit"])["type"], None, 1)] if answer.get("emit") else []


def calls_in(log):
    return [
        call
        for entry in log
        for call in ([Call(*entry["call"])] if "call" in entry else emitted(entry.get("key"), entry.get("answer", {})))
    ]


@dataclass
class Actor:
    begun: str
    answer: dict = field(default_factory=lambda: {"state": None, "queues": ["inbox"], "due": None, "jobs": []})
    queue: list = field(default_factory=list)
    taken: set = field(default_factory=set)
    reported: set = field(default_factory=set)
    # The hang-up of each job's request.
    running: dict = field(default_factory=dict)
    is_turning: bool = False

    def take(self, message):
        self.queue.remove(message)
        self.taken.add(message["id"])

    def next_message(self):
        self.queue = [each for each in self.queue if each["id"] is None or each["id"] not in self.taken]
        return next((each for each in self.queue if each["queue"] in self.answer["queues"]), None)


class Stage(rivet.Client):
    def __init__(self, name, log):
        super().__init__("http://127.0.0.1:1", MACHINES.values(), token=TOKEN)  # Nothing is sent there.
        self.name, self.actors, self.now, self.requests, self.numbers = name, {}, 0, {}, itertools.count()
        done = max(entry["step"] + 1 for entry in log if "step" in entry)
        self.steps, self.world = STORIES[name].steps[done:], World(calls_in(log))
        if OPEN in STORIES[name].steps[:done]:
            self.world.gate.set()
        self.app = rivet.create_app(MACHINES.values(), token=TOKEN, deps={name: self.world}, retry=RETRY)
        for entry in log:
            self.recall(entry)

    def _call(self, id, action, args, creates):
        """The client's way to Rivet. This is the only private name here, and the stories' ids are their own keys."""
        if action == "deliver":
            return self.deliver(id, *args)
        answer = self.actors[id].answer
        return {"begun": True, "text": answer["state"], "ended": answer.get("ended")}

    def recall(self, entry):
        self.now = max(self.now, entry.get("at", 0))
        if "delivery" in entry:
            self.deliver(**entry["delivery"])
        elif entry.get("operation") == "run":
            self.report(self.actors[entry["key"]], entry["request"]["job"], entry["answer"])
        elif entry.get("operation") == "turn" and self.post(entry["answer"]):
            actor = self.actors[entry["key"]]
            actor.next_message()
            text = (entry["request"]["message"] or {}).get("text")
            if message := next((each for each in actor.queue if each["text"] == text), None):
                actor.take(message)
            actor.answer = entry["answer"]

    def deliver(self, key, queue, message, creates):
        if creates and key in self.actors:
            return "duplicate" if self.actors[key].begun == message["id"] else "occupied"
        if creates:
            self.actors[key] = Actor(message["id"])
        if key not in self.actors:
            return "missing"
        self.actors[key].queue.append({"queue": queue, "at": self.now, "id": None, **message})
        return "accepted"

    def post(self, answer):
        return not answer.get("post") or self.deliver(**answer["post"]) not in ("missing", "occupied")

    def report(self, actor, job, answer):
        actor.queue.append({"queue": "results", "at": self.now, "id": None, "text": answer["text"]})
        actor.reported.add(job)

    async def ask(self, operation, request, hang_up=None):
        """The app's answer, or nothing after a hang-up."""
        parts, body = [{"type": "http.request", "body": json.dumps(request).encode()}], bytearray()

        async def receive():
            return parts.pop() if parts else await (hang_up or asyncio.Event()).wait() and {"type": "http.disconnect"}

        async def send(part):
            body.extend(part.get("body", b""))

        headers = [(b"authorization", f"Bearer {TOKEN}".encode())]
        await self.app({"type": "http", "method": "POST", "path": f"/s/{operation}", "headers": headers}, receive, send)
        answer = json.loads(body) if body.strip() else None
        assert "error" not in (answer or {}), answer
        return answer

    async def turn(self, key, message):
        actor = self.actors[key]
        given = message and {"text": message["text"], "at": message["at"]}
        request = {"state": actor.answer["state"], "message": given, "now": self.now}
        if not self.post(answer := await self.ask("turn", request)):
            answer = await self.ask("turn", {**request, "missing": True})
        self.world.calls += emitted(key, answer)
        if message:
            actor.take(message)
        actor.answer, actor.is_turning = answer, False

    async def attend(self, actor, job, hang_up):
        if answer := await self.ask("run", {"state": actor.answer["state"], "job": job}, hang_up):
            self.report(actor, job, answer)

    def begin(self, work):
        token = REQUEST.set(number := next(self.numbers))
        self.requests[number] = asyncio.create_task(work)
        REQUEST.reset(token)

    async def rest(self):
        """Wait until every request has been answered, or its function waits for the story."""
        while True:
            for _ in range(10):  # A function at the gate hears of an opening or a hang-up a few passes later.
                await asyncio.sleep(0)
            for number, task in list(self.requests.items()):
                if task.done():
                    self.requests.pop(number).result()
            waiting = {each for _, each in self.world.waiting}
            if not (busy := [task for number, task in self.requests.items() if number not in waiting]):
                return
            await asyncio.wait(busy, timeout=0.001)

    def match_jobs(self, actor):
        unwanted = actor.running.keys() - actor.answer["jobs"]
        wanted = [job for job in actor.answer["jobs"] if job not in actor.running and job not in actor.reported]
        for job in unwanted:
            actor.running.pop(job).set()
        for job in wanted:
            actor.running[job] = asyncio.Event()
            self.begin(self.attend(actor, job, actor.running[job]))
        return bool(unwanted or wanted)

    def begin_turn(self, key, actor):
        queues, due = actor.answer["queues"], actor.answer["due"]
        if actor.is_turning or (not queues and due is not None and due > self.now):
            return False
        if queues and not actor.next_message() and due is not None and due <= self.now:
            actor.queue.append({"queue": "results", "at": self.now, "id": None, "text": "{}"})
        if queues and not actor.next_message():
            return False
        actor.is_turning = True
        self.begin(self.turn(key, actor.next_message()))
        return True

    def take_step(self):
        match self.steps[0] if self.steps else None:
            case "start", chart, id, input:
                self.start(chart, id, input)
            case "send", event, event_id, to:
                self.send(to or self.name, event, event_id)
            case "called", *labels if not self.world.has_seen(*labels):
                return False
            case "in", state if self.snapshot(self.name, 0).state != state:
                return False
            case ("open",):
                self.world.gate.set()
            case None:
                return False
        del self.steps[0]
        return True

    def leap(self):
        dues = [due for actor in self.actors.values() if (due := actor.answer["due"]) is not None and due > self.now]
        # A retry's delay counts from the end of its attempt, which is a little after this clock's time.
        if soon := [due for due in dues if due < self.now + 2 * A_WHILE]:
            self.now = min(soon)
        return bool(soon)

    async def finish(self):
        """Go on until nothing is left to do, and give the first instance's ending."""
        while (
            any(self.match_jobs(actor) for actor in self.actors.values())
            or any(self.begin_turn(key, actor) for key, actor in self.actors.items())
            or self.take_step()
            or self.leap()
        ):
            await self.rest()
        unended = [key for key, actor in self.actors.items() if not actor.answer["ended"]]
        assert (unended, self.steps, self.world.waiting) == ([], [], [])
        try:
            return self.result(self.name, 0)
        except perdure.PerdureError as error:
            return ending_of(error)
