"""Finding instances by any mix of filters, in the order of their age or of an entry.

The plan is chosen here, since a database's statistics cannot tell one field's entries from another's. There are two
ways to fill a page: read all that the narrowest filter allows and sort it, or walk the index of the order until enough
match. Both are tried in turn with a budget that grows, so a page costs a small multiple of the better one.

A statement reads one index, and asks everything else in subqueries by primary key, which no planner can get wrong.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from perdure.chart.data import dumps
from perdure.engine import sortable
from perdure.engine.sortable import NEXT
from perdure.engine.store.base import Session
from perdure.engine.store.counts import Tally

_FIRST_BUDGET = 500
_GROWTH = 4
_ALL = 1 << 62

# A sortable text and an instance's id.
Position = tuple[str, str]


class Sql(NamedTuple):
    text: str
    values: tuple[Any, ...] = ()


def _sql(template: str, *parts: Sql) -> Sql:
    """Each `%s` in the template is one of the parts."""
    return Sql(template % tuple(it.text for it in parts), tuple(value for it in parts for value in it.values))


def _all(terms: Iterable[Sql]) -> Sql:
    parts = list(terms)
    return _sql(" AND ".join(["%s"] * len(parts)) or "TRUE", *parts)


def _between(column: str, low: Any, high: Any) -> Sql:
    """A planner takes a range whose ends it cannot see for a narrow one, and so keeps to the index."""
    return Sql(f"{column} >= (SELECT ?) AND {column} < (SELECT ?)", (low, high))


class Condition(NamedTuple):
    """That the entry `name` has a value from `low` up to but not `high`, and is `among` these if they are given."""

    name: str
    low: str = sortable.MOMENT
    high: str = sortable.END
    among: frozenset[str] | None = None

    def holds(self, value: str) -> bool:
        return self.low <= value < self.high and (self.among is None or value in self.among)

    @property
    def term(self) -> Sql:
        within = _between("entry", self.name + self.low, self.name + self.high)
        if self.among is None:
            return within
        return _all([Sql("entry {in_texts}", (dumps(sorted(self.name + it for it in self.among)),)), within])


@dataclass(frozen=True, slots=True)
class Search:
    """Which instances are wanted. `age` and `order` name entries; without them, a row's `entered_at` is used.

    `places` may be `None`, for all of them, only if there is no `entered_by`.
    """

    places: Sequence[int] | None
    conditions: Sequence[Condition] = ()
    parent: str | None = None
    has_incident: bool = False
    id_prefix: str | None = None
    entered_by: int | None = None
    ids: Sequence[str] | None = None
    age: str | None = None
    order: str | None = None


class Hit(NamedTuple):
    value: str
    id: str
    version: int
    entered_at: int

    @property
    def position(self) -> Position:
        return self.value, self.id


class _Index(NamedTuple):
    """A filter that an index can answer alone: a term on `instances`, or on the entries with this `name`."""

    term: Sql
    name: str | None = None

    @property
    def rows(self) -> Sql:
        """It names each row `it`."""
        return _sql(f"{{p}}{'instances' if self.name is None else 'entries'} it WHERE %s", self.term)

    @property
    def id(self) -> str:
        return "it.id" if self.name is None else "it.instance"

    def ask(self, name: str | None, what: Sql) -> Sql:
        """What the instance of the row `it` has in its entry `name`, or else in its own row."""
        if name == self.name:
            return what
        if name is None:
            return _sql(f"(SELECT %s FROM {{p}}instances WHERE id = {self.id})", what)
        return _sql(f"(SELECT %s FROM {{p}}entries WHERE instance = {self.id} AND name = %s)", what, Sql("?", (name,)))

    def test(self, filters: Sequence["_Index"]) -> Sql:
        """Whether a row passes. Filters on its own row are hidden from the planner, which may prefer them."""
        names = dict.fromkeys(each.name for each in filters if each != self)
        terms = {name: _all(each.term for each in filters if each.name == name and each != self) for name in names}
        return _all(_sql("coalesce(%s, FALSE)", self.ask(name, term)) for name, term in terms.items())

    def where(self, filters: Sequence["_Index"]) -> Sql:
        return _sql("%s AND %s", self.rows, self.test(filters))


def _of_prefix(prefix: str) -> _Index:
    return _Index(Sql("id BETWEEN ? AND ?", (prefix, prefix + "\U0010ffff" * 255)))


def _of_places(search: Search, places: Sequence[int]) -> _Index:
    term = _all([Sql("place {in_numbers}", (dumps(list(places)),)), _between("place", min(places), max(places) + 1)])
    is_bounded = search.entered_by is not None and search.age is None
    return _Index(_all([term, Sql("entered_at <= ?", (search.entered_by,))]) if is_bounded else term)


def _conditions(search: Search) -> list[Condition]:
    if search.entered_by is None or search.age is None:
        return list(search.conditions)
    return [*search.conditions, Condition(search.age, high=sortable.of_moment(search.entered_by + 1))]


def _filters(search: Search) -> list[_Index]:
    """From the one that is likely to be narrowest."""
    found = [] if search.parent is None else [_Index(Sql("parent = ?", (search.parent,)))]
    found += [] if search.ids is None else [_Index(Sql("id {in_texts}", (dumps(list(search.ids)),)))]
    found += [] if search.id_prefix is None else [_of_prefix(search.id_prefix)]
    found += [_Index(Sql("incident_at >= ?", (-(1 << 62),)))] if search.has_incident else []
    found += [_Index(it.term, it.name) for it in sorted(_conditions(search), key=lambda it: it.among is None)]
    return found if search.places is None else [*found, _of_places(search, search.places)]


def _size(session: Session, index: _Index, most: int) -> int:
    sql = _sql("SELECT count(*) FROM (SELECT 1 FROM %s LIMIT %s) few", index.rows, Sql("?", (most,)))
    return int(session.query(*sql)[0][0])


def _narrowest(session: Session, filters: Sequence[_Index], budget: int) -> _Index | None:
    """The filter that allows the fewest, if those are fewer than the budget."""
    found = None
    for index in filters:
        if budget and (size := _size(session, index, budget)) < budget:
            found, budget = index, size
    return found


def has_more_with_prefix(session: Session, prefix: str, count: int) -> bool:
    return _size(session, _of_prefix(prefix), count + 1) > count


def count(session: Session, search: Search) -> int:
    filters, budget = _filters(search) or [_Index(Sql("TRUE"))], _FIRST_BUDGET
    while (index := filters[0] if len(filters) == 1 else _narrowest(session, filters, budget)) is None:
        budget *= _GROWTH
    return int(session.query(*_sql("SELECT count(*) FROM %s", index.where(filters)))[0][0])


def tally(session: Session, search: Search, most: int) -> Tally:
    """As `count`, but it reads about `most` rows for each filter. If every filter allows more, it is capped."""
    filters = _filters(search) or [_Index(Sql("TRUE"))]
    if len(filters) == 1:
        size = _size(session, filters[0], most + 1)
        return Tally(min(size, most), size > most)
    narrow = _narrowest(session, filters, min(_FIRST_BUDGET, most)) or _narrowest(session, filters, most + 1)
    index = narrow or filters[0]
    # Each further filter costs a look-up for a row, so fewer rows are tried if they cannot all be.
    tried = Sql("?", (most if narrow else most // _GROWTH + 1,))
    sql = _sql(
        "SELECT count(*) FROM (SELECT %s AS passes FROM %s LIMIT %s) few WHERE passes",
        index.test(filters),
        index.rows,
        tried,
    )
    return Tally(int(session.query(*sql)[0][0]), narrow is None)


@dataclass(slots=True)
class _Page:
    """The hits so far, and the stretches of the order that are yet to be walked, each from a position up to another."""

    session: Session
    search: Search
    is_descending: bool
    limit: int
    hits: list[Hit]

    @property
    def name(self) -> str | None:
        return self.search.order or self.search.age

    @property
    def column(self) -> Sql:
        return Sql("entered_at" if self.name is None else "entry")

    def within(self, sort: Sql, id: str, lower: Position, upper: Position) -> Sql:
        def bound(position: Position) -> Sql:
            value = sortable.moment_of(position[0]) if self.name is None else self.name + position[0]
            return Sql("(?, ?)", (value, position[1]))

        return _sql(f"(%s, {id}) >= %s AND (%s, {id}) < %s", sort, bound(lower), sort, bound(upper))

    def text_of(self, value: Any) -> str:
        return sortable.of_moment(value) if self.name is None else str(value[len(self.name) :])

    def ordered(self, select: Sql, count: int, offset: int = 0) -> list[Any]:
        order = "1 DESC, 2 DESC" if self.is_descending else "1, 2"
        return self.session.query(f"{select.text} ORDER BY {order} LIMIT ? OFFSET ?", (*select.values, count, offset))

    def add(self, index: _Index, rows: Sql) -> None:
        age = self.search.age
        columns = (
            index.ask(self.name, self.column),
            Sql(index.id),
            index.ask(None, Sql("version")),
            index.ask(age, Sql("entered_at" if age is None else "entry")),
        )
        for value, id, version, entered in self.ordered(
            _sql("SELECT %s, %s, %s, %s FROM %s", *columns, rows), self.limit
        ):
            entered_at = entered if age is None else sortable.moment_of(entered[len(age) :])
            self.hits.append(Hit(self.text_of(value), id, version, entered_at))
        self.hits.sort(reverse=self.is_descending)
        del self.hits[self.limit :]

    def sort(self, index: _Index, filters: Sequence[_Index], lower: Position, upper: Position) -> None:
        """The other filters are asked in order, until the page is full, since each answer is on a page of its own."""
        values = _sql(f"SELECT %s AS value, {index.id} AS id FROM %s", index.ask(self.name, self.column), index.rows)
        # The inner limit keeps the planner from looking each value up again for each bound.
        select = _sql(
            "SELECT * FROM (%s LIMIT %s) few WHERE %s",
            values,
            Sql("?", (_ALL,)),
            self.within(Sql("value"), "id", lower, upper),
        )
        candidates, size, asked = self.ordered(select, _ALL), 2 * self.limit, 0
        self.hits.clear()
        while candidates:
            some, candidates, asked = candidates[:size], candidates[size:], asked + size
            chosen = _Index(Sql("id {in_texts}", (dumps([id for _, id in some]),)))
            # A value may have changed since it was read. The bounds are hidden from the planner too.
            within = self.within(chosen.ask(self.name, self.column), chosen.id, lower, upper)
            self.add(chosen, _sql("%s AND coalesce(%s, FALSE)", chosen.where(filters), within))
            if self.is_full_by((self.text_of(some[-1][0]), some[-1][1])):
                break
            # Twice as many as should fill the page, going by how many have matched so far.
            size = 2 * (self.limit - len(self.hits) + 1) * asked // (len(self.hits) + 1) + 1

    def stretch(self, place: int | None, lower: Position, upper: Position) -> _Index:
        within = self.within(self.column, "id" if self.name is None else "instance", lower, upper)
        return _Index(within if place is None else _all([Sql("place = ?", (place,)), within]), self.name)

    def edge(self, place: int | None, lower: Position, upper: Position, distance: int) -> Position | None:
        index = self.stretch(place, lower, upper)
        found = self.ordered(_sql(f"SELECT %s, {index.id} FROM %s", self.column, index.rows), 1, distance)
        return (self.text_of(found[0][0]), found[0][1]) if found else None

    def walk(self, place: int | None, filters: Sequence[_Index], lower: Position, upper: Position) -> None:
        index = self.stretch(place, lower, upper)
        self.add(index, index.where(filters))

    def is_full_by(self, edge: Position) -> bool:
        """Whether nothing beyond this position could get on the page."""
        return len(self.hits) == self.limit and (self.hits[-1].position >= edge) == self.is_descending


def _bounds(search: Search, name: str | None, after: Position | None, is_descending: bool) -> tuple[Position, Position]:
    lowers, uppers = [(sortable.MOMENT, "")], [(sortable.END, "")]
    for each in _conditions(search):
        if each.name == name:
            lowers.append((max(each.low, min(each.among or [""])), ""))
            uppers.append((min(each.high, max(each.among or [sortable.END]) + NEXT), ""))
    if name is None and search.entered_by is not None:
        uppers.append((sortable.of_moment(search.entered_by + 1), ""))
    if after is not None and is_descending:
        uppers.append(after)
    elif after is not None:
        lowers.append((after[0], after[1] + NEXT))
    return max(lowers), min(uppers)


def page(
    session: Session,
    search: Search,
    after: Position | None,
    is_descending: bool,
    limit: int,
    gives_up: Callable[[int], bool] = lambda rows: False,
) -> list[Hit]:
    """The first hits that follow `after`. If it `gives_up` before reading so many rows, only those found so far."""
    found, filters = _Page(session, search, is_descending, limit, []), _filters(search)
    lower, upper = _bounds(search, found.name, after, is_descending)
    # Each place has its own stretch in the index of `entered_at`, and is then no further filter.
    places: Sequence[int | None] = [None]
    tests = filters
    if found.name is None:
        places = [each.place for each in session.places()] if search.places is None else search.places
        tests = filters if search.places is None else filters[:-1]
    stretches, budget = dict.fromkeys(places, (lower, upper)), max(_FIRST_BUDGET, limit)
    while stretches and not (tests and gives_up(budget)):
        if tests and (index := _narrowest(session, filters, budget)):
            found.sort(index, filters, lower, upper)
            break
        for place, (first, end) in list(stretches.items()):
            if tests and gives_up(budget):
                return found.hits
            edge = found.edge(place, first, end, budget) if tests else None
            near, far = (first, edge or end), (edge or first, end)
            if is_descending:
                near, far = far, near
            found.walk(place, tests, *near)
            stretches[place] = far
            if edge is None or found.is_full_by(edge):
                del stretches[place]
        budget *= _GROWTH
    return found.hits


def entries_of(session: Session, instance: str) -> dict[str, str]:
    """By name, the value of each of an instance's entries."""
    found = session.query("SELECT name, entry FROM {p}entries WHERE instance = ?", (instance,))
    return {name: entry[len(name) :] for name, entry in found}
