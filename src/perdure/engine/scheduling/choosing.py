"""Which instances a poll takes, and in what order.

A higher priority goes first. Within one, charts take turns, and within a chart its functions. A lane is made of flows,
one for each tenant and limit key, which take turns too, and within a flow the instance that has waited longest is
first. The next flow is the next entry of an index, so a choice costs the same however much work is waiting.
"""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby, islice
from typing import NamedTuple, TypeVar

from perdure.engine.instance.catalog import Catalog
from perdure.engine.limits import parts_of
from perdure.engine.scheduling.lines import Line
from perdure.engine.scheduling.permits import UNLIMITED, Permits
from perdure.engine.scheduling.records import Allowance, Capacity, Claim, Path, Poll, Quota
from perdure.engine.settings import Settings
from perdure.engine.store import flows
from perdure.engine.store.base import Session
from perdure.engine.store.flows import TENANT_END, Group
from perdure.engine.store.rows import PAGE_BYTES, Lane, Row

MAX_POLLED = 500
_MIN_POLLED = 32
# How many flows with nothing to start one poll passes over in a lane. The next poll goes on from there.
MAX_PASSED, MAX_PASSED_KEYS = 1000, 200
# A query costs about as much as passing over this many.
_QUERY = 8
# How often one poll tries a key's line, whose first flows other workers may have served.
_TRIES = 4
_MAX_REMEMBERED = 20_000
_WHOLE = 10_000

Item = TypeVar("Item")
Key = TypeVar("Key")


class _Wait(NamedTuple):
    lane: Lane
    flow: str
    due: int
    quota: Quota


class _Pick(NamedTuple):
    id: str
    priority: int = 0
    row: Row | None = None
    wait: _Wait | None = None


def choose_rows(
    session: Session, poll: Poll, capacity: Capacity, catalog: Catalog, settings: Settings, takes_transitions: bool
) -> dict[str, Row]:
    """By id: the instances whose effects are to have the free slots, and then those with something due."""
    capacity.slots, capacity.quotas, capacity.waits = capacity.count_slots(), {}, {}
    chooser = _Chooser(session, poll, capacity, catalog, settings)
    picks = chooser.effects()
    if takes_transitions:
        # Taking more than there are slots left for would cost each of their effects one more write to be claimed.
        picks += chooser.transitions(min(capacity.slots - len(picks), MAX_POLLED))
    rows = {pick.id: pick.row for pick in picks if pick.row}
    if unread := {pick.id: None for pick in picks if pick.id not in rows}:
        rows |= {row.id: row for row in session.load(unread).rows}
    if permits := capacity.permits:
        poll.is_crowded, poll.next_due = poll.is_crowded or permits.is_crowded, min(poll.next_due, permits.opens_in)
    return {pick.id: rows[pick.id] for pick in picks if pick.id in rows}


def interleave(groups: Iterable[Iterable[Item]]) -> Iterator[Item]:
    """The first of each group, then the second of each, and so on. Nothing is read before it is needed."""
    remaining: Iterable[Iterator[Item]] = map(iter, groups)
    while remaining:
        current, remaining = remaining, []
        for group in current:
            for item in islice(group, 1):
                remaining.append(group)
                yield item


def _share(room: int, count: int) -> int:
    return -(-room // count)


def _shares(room: int, parts: Collection[Item]) -> Iterator[tuple[Item, int]]:
    """Even shares of at least one. The first parts get what is left over."""
    each, rest = divmod(room, len(parts))
    return ((part, max(each + (position < rest), 1)) for position, part in enumerate(parts))


class _Chooser:
    def __init__(self, session: Session, poll: Poll, capacity: Capacity, catalog: Catalog, settings: Settings) -> None:
        self.session, self.poll, self.capacity, self.catalog, self.turns = (
            session,
            poll,
            capacity,
            catalog,
            capacity.turns,
        )
        self.bounds = settings.bounds
        # Read after the slots were counted, so it has every job whose slot is among those.
        self.ended = list(capacity.ended.values())
        self.size = PAGE_BYTES // max(len(poll.lanes) + len(poll.definitions), 1)
        if any(lane.function in settings.bounds for lane in poll.lanes):
            capacity.permits = Permits(session, settings, self.turns.pace)
        needs_time = poll.definitions or any(lane.kind != "row" for lane in poll.lanes)
        self.now = capacity.permits.now // 1000 if capacity.permits else settings.now(session) if needs_time else 0
        # A test's clock stands still, so `until_idle` has to see every flow at once.
        self.sees_all = settings.clock is not None
        # By function: how much of its limit's room is spoken for, and how much is sure to be used.
        self.offered, self.picked = Counter[str | None](), Counter[str | None]()
        # The lanes that may have more work which could start now.
        self.unfinished: set[Lane] = set()
        self.passes_left = 0

    def effects(self) -> list[_Pick]:
        lanes = [it for it in self.poll.lanes if it.kind != "transitions"]
        picks = self._by_priority(lanes, self.capacity.slots, self.ended)
        self.capacity.is_open = all(lane.kind == "row" for lane in self.unfinished)
        return picks

    def transitions(self, room: int) -> list[_Pick]:
        """Each definition's own wakes always get a share, since the leases of dead workers are among them."""
        definitions, excluded = self.poll.definitions, self.poll.excluded
        share = max(room // max(len(definitions), 1), _MIN_POLLED) + len(excluded)
        due = (self.session.due(each, self.now, share, self.size) for each in definitions)
        plain = [[_Pick(row.id, 0, row) for row in rows if row.id not in excluded] for rows in due]
        ranked = self._by_priority([it for it in self.poll.lanes if it.kind == "transitions"], max(room, _MIN_POLLED))
        return sorted(interleave([ranked, *plain]), key=lambda pick: -pick.priority)

    def _by_priority(self, lanes: list[Lane], room: int, ended: Collection[Claim] = ()) -> list[_Pick]:
        """The slot of a job that has just `ended` is kept from lower priorities, since its instance may need it."""
        picks, room = list[_Pick](), min(room, MAX_POLLED)
        self.unfinished = set(lanes)
        for priority, group in groupby(sorted(lanes, key=lambda lane: -lane.priority), lambda lane: lane.priority):
            level, self.offered = {self._path(lane): lane for lane in group}, self.picked.copy()
            left = room - len(picks) - sum(claim.priority > priority for claim in ended)
            picks += self._share_keys(self._in_turn(level, 2, left), left)
            if not self.unfinished.isdisjoint(level.values()):
                break
        for pick in picks:
            if pick.wait:
                self._grant(pick.id, pick.wait)
        return picks

    def _share_keys(self, picks: list[_Pick], slots: int) -> list[_Pick]:
        """What was picked for a key that others wait for too is replaced by the first in that key's line."""
        if not self.turns.lines:
            return picks
        kept, contested = list[_Pick](), dict[Line, list[_Pick]]()
        for pick in picks:
            line = pick.wait and max(self._lines(pick.wait.lane, pick.wait.flow), key=len, default=None)
            (contested.setdefault(line, []) if line and len(line) > 1 else kept).append(pick)
        shared = []
        for line, own in contested.items():
            waits = [pick.wait for pick in own if pick.wait]
            most = sum(quota.left for quota in {wait.quota for wait in waits})
            found = self._from_line(line, min(most, self._room(waits[0].lane, line.part), slots))
            # A line that has yet to hear of flows which are gone must not leave the key unused.
            shared.append(found or own)
        return list(interleave([kept, *shared]))

    def _lines(self, lane: Lane, flow: str) -> Iterator[Line]:
        """One for each of a flow's keys. Recovered work is started one piece at a time, so it stands in none."""
        for part in () if lane.is_recovered else parts_of(flows.limit_keys(flow)):
            line = self.turns.lines.get(key := (lane.function, lane.priority, part))
            _remember(self.turns.lines, key, line := Line(part) if line is None else line)
            yield line

    def _from_line(self, line: Line, room: int) -> list[_Pick]:
        for _ in range(_TRIES):
            turns = Counter(line.take_turn() for _ in range(room if line else 0))
            can_start = (it for it in turns if it[0] in self.poll.lanes and self._room(it[0], flows.limit_keys(it[1])))
            heads, picks = self._heads({flow: turns[lane, flow] for lane, flow in can_start}), []
            for (lane, flow), count in turns.items():
                if heads.get(flow):
                    quota = Quota(count)
                    picks.append(
                        [_Pick(id, lane.priority, None, _Wait(lane, flow, at, quota)) for id, at in heads[flow]]
                    )
                else:
                    line.leave(lane, flow)
            if picks:
                return list(interleave(picks))
        return []

    def _path(self, lane: Lane) -> Path:
        """The turns that a lane takes part in, from the widest. A limit has its own, since it is scarce by itself."""
        chart = self.catalog.known[lane.definition].machine.id
        outer = ("limit", lane.function) if lane.function in self.bounds else chart
        return lane.kind == "transitions", lane.priority, outer, chart, lane.function, lane

    def _in_turn(self, lanes: dict[Path, Lane], depth: int, room: int) -> list[_Pick]:
        """Share the room evenly among the parts at one depth, beginning with the one that has gone longest without."""
        if len(path := next(iter(lanes))) == depth:
            return self._from_lane(lanes[path], room)
        parts: dict[Path, dict[Path, Lane]] = {}
        for path, lane in lanes.items():
            parts.setdefault(path[: depth + 1], {})[path] = lane
        served, taken = self.turns.served, []
        for position, part in enumerate(sorted(parts, key=lambda part: served.get(part, 0))):
            if room > 0 and (picks := self._in_turn(parts[part], depth + 1, _share(room, len(parts) - position))):
                self.turns.count += 1
                _remember(served, part, self.turns.count)
                taken.append(picks)
                room -= len(picks)
        return taken[0] if len(taken) == 1 else list(interleave(taken))

    def _room(self, lane: Lane, limit_keys: str = "") -> int:
        """A job that has just ended keeps its share of a limit from lower priorities, as it does its slot."""
        if not self.capacity.permits:
            return UNLIMITED
        room = self.capacity.permits.room(lane.function, limit_keys)
        for claim in self.ended:
            if claim.priority > lane.priority and claim.permit and claim.permit.is_under(lane.function, limit_keys):
                room -= 1
        return max(room, 0)

    def _from_lane(self, lane: Lane, share: int) -> list[_Pick]:
        allowed = self._room(lane) - self.offered[lane.function]
        if lane.is_recovered:
            allowed = min(allowed, int(self.capacity.takes_recovered))
        wanted = min(share, allowed)
        picks, has_more = (
            ([], False) if wanted <= 0 else (self._rows if lane.kind == "row" else self._waits)(lane, wanted)
        )
        if picks and allowed < UNLIMITED // 2:
            self.offered[lane.function] += wanted
            self.picked[lane.function] += len(picks)
        if not has_more or len(picks) >= allowed:
            self.unfinished.discard(lane)
        return picks

    def _rows(self, lane: Lane, wanted: int) -> tuple[list[_Pick], bool]:
        excluded, quota = self.poll.excluded, Quota(wanted)
        found = self.session.ready(lane, wanted + len(excluded), self.size)
        rows = [row for row in found if row.id not in excluded][:wanted]
        assert self.capacity.quotas is not None
        self.capacity.quotas.update(((row.id, lane.function), quota) for row in rows)
        return [_Pick(row.id, 0, row) for row in rows], len(rows) == wanted

    def _waits(self, lane: Lane, wanted: int) -> tuple[list[_Pick], bool]:
        oldest = flows.oldest(self.session, lane, self.now, wanted + 1)
        is_backlog, by_tenant = len(oldest) > wanted, dict[str, list[str]]()
        if not is_backlog:
            in_order = self._with_room(lane, oldest)
        else:
            firsts = self._firsts(lane, wanted)
            if len(firsts) == wanted and lane.kind == "effects":
                picks = self._one_each(lane, firsts)
                return picks, bool(picks)
            in_order = [first.flow for first in firsts]
            if self.passes_left <= 0:
                in_order = list(dict.fromkeys([*in_order, *self._with_room(lane, oldest)]))[:wanted]
        for flow in in_order:
            by_tenant.setdefault(flow[:TENANT_END], []).append(flow)
        if not by_tenant:
            self.poll.held.add(lane)
            return [], False
        shares = dict(each for own, part in _shares(wanted, by_tenant.values()) for each in _shares(part, own))
        rooms = {flow: self._room(lane, flows.limit_keys(flow)) for flow in shares}
        counts = {flow: min(shares[flow] if is_backlog else wanted, rooms[flow]) for flow in shares}
        heads = self._heads(counts)
        quotas = {flow: Quota(max(shares[flow], len(heads[flow]))) for flow in shares}
        in_turn = interleave(
            interleave([(it, *head) for head in heads[it]] for it in own) for own in by_tenant.values()
        )
        chosen = list(islice(in_turn, wanted))
        picks = [_Pick(id, lane.priority, None, _Wait(lane, flow, due, quotas[flow])) for flow, id, due in chosen]
        if lane.kind == "transitions":
            self.capacity.allowances = self.capacity.allowances or {}
            for flow, id, _ in chosen:
                self.capacity.allowances[id] = Allowance(lane.priority, _share(shares[flow], len(heads[flow])))
        is_cut_short = len(picks) == wanted or any(len(heads[it]) == counts[it] < rooms[it] for it in shares)
        return picks, is_backlog and is_cut_short

    def _one_each(self, lane: Lane, firsts: list[Group]) -> list[_Pick]:
        """With as many tenants as slots, the walk has found each one's instance already, unless that is locked."""
        ids = [first.instance for first in firsts if first.instance not in self.poll.excluded]
        rows = {row.id: row for row in self.session.unlocked(ids, self.size)} if ids else {}
        others = {first.flow: 1 for first in firsts if first.instance not in rows}
        heads, picks = self._heads(others) if others else {}, []
        for flow, due, _, id in firsts:
            if id not in rows:
                if not heads[flow]:
                    continue
                id, due = heads[flow][0]
            picks.append(_Pick(id, lane.priority, rows.get(id), _Wait(lane, flow, due, Quota(1))))
        return picks

    def _heads(self, counts: dict[str, int]) -> dict[str, list[tuple[str, int]]]:
        """The first instances of each flow, and since when they wait."""
        excluded = self.poll.excluded
        heads: dict[str, list[tuple[str, int]]] = {flow: [] for flow in counts}
        for flow, id, due in self.session.heads({it: count + len(excluded) for it, count in counts.items()}, self.now):
            if id not in excluded and len(heads[flow]) < counts[flow]:
                heads[flow].append((id, due))
        return heads

    def _grant(self, id: str, wait: _Wait) -> None:
        lane, flow, due, quota = wait
        quotas, waits = self.capacity.quotas, self.capacity.waits
        assert quotas is not None and waits is not None
        waits.setdefault(id, {})[flow] = due
        if lane.kind != "transitions":
            # A fan-out may be picked for several of its keys.
            earlier = quotas.get((id, lane.function))
            quotas[id, lane.function] = quota if earlier is None else Quota(earlier.left + quota.left)

    def _with_room(self, lane: Lane, candidates: Iterable[str]) -> list[str]:
        found = list(dict.fromkeys(candidates))
        if lane.kind != "keyed" or not self.capacity.permits:
            return found
        for flow in found:
            for line in self._lines(lane, flow):
                line.join(lane, flow)
        self.capacity.permits.read(lane.function or "", map(flows.limit_keys, found))
        return [flow for flow in found if self._room(lane, flows.limit_keys(flow))]

    def _firsts(self, lane: Lane, wanted: int) -> list[Group]:
        """The next flows that have work which can start: one of each tenant, and then a second of each."""

        def can_start(group: Group) -> bool:
            if group.due <= self.now and (not is_limited or self._room(lane, flows.limit_keys(group.flow))):
                self.passes_left += _QUERY  # Only the queries that find nothing count.
                return True
            self.passes_left -= 1
            return False

        def of_tenant(tenant: Group) -> Iterator[Group]:
            groups = [tenant] if tenant.is_single else self._walk(lane, tenant.flow[:TENANT_END], _WHOLE, 2)
            return filter(can_start, groups)

        is_limited, is_keyed = self.capacity.permits is not None, lane.kind == "keyed"
        self.passes_left = UNLIMITED if self.sees_all else MAX_PASSED_KEYS if is_keyed else MAX_PASSED
        tenants = self._walk(lane, flows.prefix(lane), TENANT_END, wanted)
        return list(islice(interleave(map(of_tenant, tenants)) if is_keyed else filter(can_start, tenants), wanted))

    def _walk(self, lane: Lane, prefix: str, width: int, chunk: int) -> Iterator[Group]:
        """Once round the flows that begin with `prefix`, from the cursor. Those that share `width` letters are one."""
        cursors, first = self.turns.cursors, None
        _remember(cursors, prefix, start := cursors.get(prefix, prefix))
        for after, end in ((start, flows.after(prefix)), (prefix, start)):
            while after < end:
                if self.passes_left <= 0:
                    return
                groups = flows.groups(self.session, after, end, width, chunk := min(chunk, self.passes_left))
                self.passes_left -= _QUERY
                if lane.kind == "keyed":
                    self._with_room(lane, (group.flow for group in groups))  # This reads their limits together.
                for group in groups:
                    after = flows.after(group.flow[:width])
                    first = first or after
                    cursors[prefix] = after
                    yield group
                if len(groups) < chunk:
                    break
                chunk *= 2
        if first:  # All have had a turn, so another is first in the next round.
            _remember(cursors, prefix, first)


def _remember(entries: OrderedDict[Key, Item], key: Key, value: Item) -> None:
    entries[key] = value
    entries.move_to_end(key)
    if len(entries) > _MAX_REMEMBERED:
        entries.popitem(last=False)
