"""Whose turn it is with a limit's key that several tenants or charts wait for.

No index leads from a key to its flows, and a poll passes over the flows whose key is held. So a worker notes those
that it has seen, and when the key has room it goes to the first of them, whichever the poll came upon.
"""

from perdure.engine.store.rows import Lane

# For one key and lane. More flows than this join as others are served.
MAX_IN_LINE = 20_000


class Line:
    """The lanes take turns, and within each its flows. A flow that is in line may have nothing left to start."""

    __slots__ = ("lanes", "part")

    def __init__(self, part: str) -> None:
        self.part = part
        self.lanes: dict[Lane, dict[str, None]] = {}

    def __len__(self) -> int:
        return sum(map(len, self.lanes.values()))

    def join(self, lane: Lane, flow: str) -> None:
        if len(flows := self.lanes.setdefault(lane, {})) < MAX_IN_LINE:
            flows[flow] = None

    def leave(self, lane: Lane, flow: str) -> None:
        self.lanes.get(lane, {}).pop(flow, None)
        if not self.lanes.get(lane):
            self.lanes.pop(lane, None)

    def take_turn(self) -> tuple[Lane, str]:
        """The first flow, which goes to the back, or makes way if the line is full."""
        lane = next(iter(self.lanes))
        flows = self.lanes[lane] = self.lanes.pop(lane)
        del flows[flow := next(iter(flows))]
        if len(flows) < MAX_IN_LINE - 1:
            flows[flow] = None
        return lane, flow
