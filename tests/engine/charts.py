"""Small charts that several tests share."""

import threading

import perdure


def expr(text):
    return {"@expr": text}


def counter(actions=(), guard=None, **functions):
    """Counts ADD events, and keeps the `tag` of each in order."""
    add = {
        "context": {"n": expr("context.n + 1"), "tags": expr("context.tags + [get(event, 'tag', None)]")},
        "actions": list(actions),
        **({"guard": "allowed"} if guard else {}),
    }
    chart = {
        "id": "counter",
        "initial": "open",
        "context": {"n": 0, "tags": []},
        "output": expr("context.n"),
        "states": {"open": {"on": {"ADD": add, "CLOSE": "closed"}}, "closed": {"type": "final"}},
    }
    return perdure.load(chart, actions=functions, guards={"allowed": guard} if guard else None)


def job(work, id="job", handled=True, after=None, **invoke):
    """Invokes `work`, and ends with its output or its error. ABORT leaves it and calls `after`."""
    chart = {
        "id": id,
        "initial": "working",
        "states": {
            "working": {
                "invoke": {
                    "id": "work",
                    "src": "work",
                    "input": expr("input"),
                    "onDone": "done",
                    **({"onError": "failed"} if handled else {}),
                    **invoke,
                },
                "on": {"ABORT": "aborted", "PING": {"context": {"pinged": True}}},
            },
            "aborted": {"entry": ["after"] if after else [], "on": {"AGAIN": "working"}},
            "done": {"type": "final", "output": expr("event.output")},
            "failed": {"type": "final", "output": expr("event.error")},
        },
    }
    return perdure.load(chart, actors={"work": work}, actions={"after": after} if after else None)


class Flaky:
    """A function that fails until it is mended, or a number of times, and notes each attempt."""

    def __init__(self, failures=float("inf"), error=None, output="ok"):
        self.failures, self.error, self.output = failures, error or RuntimeError("down"), output
        self.attempts = []

    def mend(self):
        self.failures = 0

    @property
    def keys(self):
        return {effect.idempotency_key for effect in self.attempts}

    def __call__(self, effect):
        self.attempts.append(effect)
        if len(self.attempts) <= self.failures:
            raise self.error.with_traceback(None)  # or its traceback would grow with every attempt
        return self.output


class Gate:
    """A function that waits until it is opened. If that takes too long, the test that made it fails."""

    patience = 30
    # The engine would retry a mere exception, so each test has an event here, which is checked when it ends.
    any_expired = threading.Event()

    def __init__(self):
        self.calls, self.opened, self.expired = [], threading.Event(), Gate.any_expired

    def __call__(self, effect):
        self.calls.append(effect)
        self.wait()
        return effect.attempt

    def wait(self):
        if self.expired.is_set() or not self.opened.wait(self.patience):
            self.expired.set()
            raise AssertionError(f"a gate was not opened within {self.patience} seconds")
