"""Counting the latest changes of state. A bound on what is read may cut through a commit, whose moves have one time."""

from collections import Counter

from perdure.engine.instance import journal
from perdure.engine.queries.selection import Selection
from perdure.engine.records import Move, Traffic
from perdure.engine.store import moves
from perdure.engine.store.base import Session

MAX_INSTANCES = 500
MAX_ENTRIES = 10_000
MAX_MOVES = 2000


def lately(session: Session, selection: Selection, within: int) -> Traffic:
    wanted = selection.runtime.settings.now(session) - within
    # The times at which something had to be left out.
    cuts: list[int] = []
    movers: list[tuple[int, str]] = []
    for each in selection.places(session):
        movers += moves.latest_movers(session, each.place, max([wanted, *cuts]), MAX_INSTANCES + 1)
        movers.sort(reverse=True)
        cuts += (at for at, _ in movers[MAX_INSTANCES : MAX_INSTANCES + 1])
        del movers[MAX_INSTANCES:]
    ids, depth = [id for _, id in movers], MAX_ENTRIES // max(len(movers), 1)
    if (at := moves.time_at_depth(session, ids, depth)) is not None and at >= wanted:
        cuts.append(at)
    found, has_more = moves.latest(session, ids, depth, max([wanted, *cuts]), MAX_MOVES)
    entries = [(each.source, journal.entry_of(*each.entry).entry) for each in found]
    if has_more:
        cuts.append(entries[-1][1].at)
    counts = Counter((source, entry.event["type"], entry.state) for source, entry in entries)
    ranked = sorted(counts, key=lambda key: (-counts[key], key[0] or "", key[1:]))
    return Traffic([Move(*key, counts[key]) for key in ranked], max([wanted, *cuts]), bool(cuts))
