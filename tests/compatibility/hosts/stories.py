"""What was done to the charts on Temporal and Rivet, and how each has to end. Never change a story; add another.

A story's first instance has its name as id and as chart. A step is one of these:

    ("start", chart, id, input)
    ("send", event, event_id, id)
    ("called", *labels)   waits until functions were called with these
    ("in", state)         waits for the first instance to be in this state
    ("open",)             lets the functions at the gate go on
    ("pause",)            where Temporal is made to continue as new
"""

from typing import NamedTuple

import perdure
from tests.compatibility.hosts.charts import EXACT

OPEN, PAUSE = ("open",), ("pause",)


class Story(NamedTuple):
    steps: list
    ending: object


def send(type, id=None, to=None, **fields):
    return "send", {"type": type, **fields}, id, to


def called(*labels):
    return "called", *labels


def ending_of(error):
    assert isinstance(error, perdure.Failure | perdure.InstanceCancelledError), error
    return error.type if isinstance(error, perdure.Failure) else "cancelled"


def story(name, *steps, ending, input=None):
    return name, Story([("start", name, name, input), *steps], ending)


_CANCEL = send("GO"), called("charging"), send("CANCEL"), ("in", "refunding")
_IDLE = ("in", "idle"), PAUSE

STORIES = dict(
    [
        story("timers", send("SPARE"), send("ADD", n=1), called(1), PAUSE, ending=[1, True, True]),
        story("retries", called("slow"), PAUSE, ending=[2, 2]),
        story("held-up", called("once"), send("ADD", n=1), send("ADD", n=2), PAUSE, send("GO"), ending=[1, 2]),
        story("fan-out", called(1, 10, 20), PAUSE, OPEN, ending=[[10, 100, 200]]),
        story("two-at-a-time", called(1, 10, 20), PAUSE, OPEN, ending=[[10, 100, 200, 20, 30]]),
        story("children", called(1, 10, 20), PAUSE, OPEN, ending=[[[10], [100], [200], [20]]]),
        story("collected", called(-1, 10), PAUSE, OPEN, ending=[[None, 100]]),
        # A function that does not stop keeps its workflow from continuing as new, so these two pause before it.
        story("settled", *_IDLE, *_CANCEL, send("GO"), OPEN, ending=[]),
        story("settled-teller", *_IDLE, *_CANCEL, send("GO"), OPEN, ending=[]),
        story("settled-clerk", *_CANCEL, send("GO"), PAUSE, OPEN, ending=[]),
        story(
            "stops",
            called("running", "busy", "retrying", "idle"),
            PAUSE,
            send("GO"),
            called("end"),
            send("GO", to="stops:spare:1", n=1),
            ending=[],
        ),
        story("cancelled", called("running", "busy"), PAUSE, send("xstate.stop"), ending="cancelled"),
        story("time-limits", called("slow"), PAUSE, ending=["late", "late", "TimeoutError", "TimeoutError"]),
        story(
            "events",
            send("ADD", "e1", n=1),
            send("ADD", "e1", n=-1),
            send("ADD", "e2", n=-2, divisor=0),
            send("SHIP", n="first"),
            send("SHIP", n="second"),
            send("PAY", cents="many"),
            send("ADD", "e3", n=3),
            called(3),
            PAUSE,
            send("ADD", "e1", n=-1),
            send("PAY", cents="5"),
            send("GO"),
            input={"exact": EXACT},
            ending=[1, 3, 5, "first", "second", EXACT],
        ),
        story(
            "messages",
            ("start", "idle", "messages:peer", None),
            called(1, "idle"),
            PAUSE,
            send("AGAIN"),
            called(2),
            send("GO"),
            ending=[1, 2, [1, 2]],
        ),
        story("failing-action", called("running", "busy"), PAUSE, send("GO"), ending="Outage"),
        story("failing-child", called(-10), PAUSE, OPEN, ending=["Declined"]),
        story("failing-actor", called("running", "busy", -10), PAUSE, OPEN, ending="Declined"),
        story("failing-timer", called("armed"), PAUSE, ending="TransitionError"),
        story("failing-send", *_IDLE, send("GO"), ending="InstanceNotFoundError"),
        story("unfit", *_IDLE, send("GO"), ending="DataError"),
        story("everything", called("armed", "slow", 10, 20, 30), PAUSE, OPEN, ending=[True, 2, [300], [100, 200]]),
    ]
)
# The errors of the events that the first instance could not apply.
DEAD_LETTERS = {"events": ["TransitionError", "DataError"]}
