"""What one step of an instance leaves for the next, and one run for the next run."""

from dataclasses import asdict, dataclass, field

import inngest

from perdure.hosts.inngest.relay.mailbox import Mailbox
from perdure.hosts.inngest.relay.wire import Events, pack, unpack
from perdure.hosts.turns.state import Data
from perdure.hosts.turns.wire import Saved, key_of


@dataclass(frozen=True, slots=True)
class Position:
    """Where an instance stands after a turn."""

    # The packed `Saved`. A step that has not changed it records an empty text.
    state: str
    now: int = 0
    # When the last wait ended. No relay has reached the instance since then.
    busy_since: int = 0
    # When the latest hold on the instance's id began, how many came before it, and when it was last sent.
    held_at: int = 0
    holds: int = 0
    hold_sent_at: int = 0
    # The queues whose next message gives the instance a turn, and when it gets one without a message. 0 is at once.
    queues: list[str] = field(default_factory=list)
    wake_at: int | None = 0
    # Whether the deployed code could not read the state. Then only `wake_at` gives a turn.
    is_unserved: bool = False
    # The attempts at invoked functions that have been started and have given no result.
    jobs: list[str] = field(default_factory=list)
    # An instance that has ended is closed once no detached function needs it for a retry.
    has_ended: bool = False
    is_closed: bool = False

    @property
    def open_queues(self) -> list[str]:
        return [] if self.is_unserved else self.queues

    @property
    def saved(self) -> Saved:
        return Saved.read(unpack(self.state))


@dataclass(frozen=True, slots=True)
class TurnRecord:
    """The output of a turn's step."""

    position: Position
    took_message: bool = False
    # The fields of a `Posted`, if the turn sent a message.
    posted: list[str | int] | None = None
    dead_letters: str = ""

    @staticmethod
    def from_json(saved: Data) -> "TurnRecord":
        return TurnRecord(**{**saved, "position": Position(**saved["position"])})


@dataclass(slots=True)
class Carried:
    """What a run of an instance begins with. `run` counts the instance's runs from 0."""

    id: str
    execution: str
    run: int
    position: Position
    mailbox: Mailbox

    @staticmethod
    def first(saved: Saved) -> "Carried":
        return Carried(saved.id, saved.execution, 0, Position(pack(saved.text)), Mailbox())

    @staticmethod
    def read(event: inngest.Event) -> "Carried":
        data: Data = dict(event.data)
        position, mailbox = Position(**data["position"]), Mailbox.from_json(unpack(data["mailbox"]))
        return Carried(data["actorId"], data["execution"], data["run"], position, mailbox)

    def as_event(self, events: Events, kind: str) -> inngest.Event:
        data = {
            "execution": self.execution,
            "run": self.run,
            "position": asdict(self.position),
            "once": key_of(self.id),
        }
        once = f"{self.execution}:{self.run}"
        return events.about(self.id, kind, {**data, "mailbox": pack(self.mailbox.to_json())}, once)
