"""What the charts' functions meet: calls that take their time, fail, and may not heed being cancelled."""

import asyncio
from dataclasses import dataclass
from typing import Any

import perdure


class Loop(asyncio.SelectorEventLoop):
    """An event loop that is run by hand."""

    is_stirred = False

    def call_soon(self, *arguments, **options):
        self.is_stirred = True
        return super().call_soon(*arguments, **options)

    call_soon_threadsafe = call_soon

    def catch_up(self):
        while self.is_stirred:
            self.is_stirred = False
            self.stop()
            self.run_forever()


@dataclass(eq=False)
class Call:
    attempt: Any
    process: Any
    heeds_cancelling: bool
    is_deadly: bool
    gate: Any = None


class World:
    def __init__(self, random, record, loop, current_process):
        self.random, self.record, self.loop, self.current_process = random, record, loop, current_process
        self.mood, self.failure_rate = "calm", random.choice([0.05, 0.2, 0.45])
        self.calls = []
        # Every effect of this function and instance kills its worker.
        self.poison = (random.choice(["note", "charge", "label", None, None, None]), "o0")

    def recover(self):
        self.mood, self.failure_rate, self.poison = "calm", 0, None

    def is_busy(self):
        if self.mood == "broken":
            raise RuntimeError("the guard cannot tell")
        return self.mood == "busy"

    def perform(self, name, effect, arguments):
        attempt = self.record.begin(name, effect, arguments, *self.current_process().claim_of_caller())
        is_deadly = (name, effect.instance_id) == self.poison
        if not is_deadly and self.random.random() < 0.3:
            return self.conclude(attempt)
        self.calls.append(Call(attempt, self.current_process(), self.random.random() < 0.3, is_deadly))
        return self.linger(self.calls[-1])

    async def linger(self, call):
        while True:
            call.gate = self.loop.create_future()
            try:
                is_killed = await call.gate
            except asyncio.CancelledError:
                if call.heeds_cancelling:
                    self.calls.remove(call)
                    self.record.end(call.attempt, "cancelled")
                    raise
            else:
                return self.record.end(call.attempt, "killed") if is_killed else self.conclude(call.attempt)

    def release(self, call, is_killed=False):
        self.calls.remove(call)
        call.gate.set_result(is_killed)
        self.loop.catch_up()

    def kill(self, process):
        self.loop.catch_up()
        for call in [each for each in self.calls if each.process is process]:
            self.release(call, is_killed=True)

    def conclude(self, attempt):
        """Outputs and errors carry the attempt's number, which shows whose result the engine took."""
        has_failed = self.random.random() < self.failure_rate
        self.record.end(attempt, "failed" if has_failed else "succeeded")
        if has_failed:
            passes = self.random.random() < 0.75
            raise perdure.Failure("no luck", "Passing" if passes else "Lasting", attempt.number, retry=passes)
        return attempt.number
