"""The successive versions of one large value, stored so that each costs about what it changes.

A version is a page with a patch to the one before. Once the patches add up to the value's size, the next page has the
whole value again, so neither writing nor reading ever costs more than a few times that size.
"""

import secrets
from dataclasses import dataclass
from typing import Any, NamedTuple

from perdure.chart.data import dumps, loads
from perdure.engine.instance.pages import Cached, Pages
from perdure.engine.instance.patches import difference, patched

# A patch counts for at least this much, which bounds the number that a reader has to apply.
_LEAST_PATCH_COST = 4096


class Version(NamedTuple):
    """It is the page `base`, which is whole, with the patches up to the page `number`. `token` is its alone."""

    base: int
    number: int
    token: str


@dataclass(slots=True)
class Series:
    """Its pages go from `first` to that of `head`. `size` is that of the head's base, and `cost` of its patches."""

    group: str
    first: int = 0
    head: Version | None = None
    size: int = 0
    cost: int = 0

    @staticmethod
    def from_json(group: str, data: list[Any]) -> "Series":
        first, head, size, cost = data
        return Series(group, first, Version(*head), size, cost)

    def to_json(self) -> list[Any]:
        return [self.first, self.head, self.size, self.cost]

    def read(self, pages: Pages, version: Version) -> Any:
        # The head is needed for the next patch, and must not be pushed out of the cache by a reader of earlier ones.
        roles = (self.group, f"earlier {self.group}")
        known = [each for role in roles if (each := pages.cache.get(pages.row.id, role))]
        earlier = [each for each in known if each.name.base == version.base and each.name.number <= version.number]
        nearest = max(earlier, key=lambda each: each.name.number, default=None)
        found = (nearest and self._follow(pages, nearest, version)) or self._follow(pages, None, version)
        if found is None:
            raise pages.missing(self.group)
        pages.cache.put(pages.row.id, roles[version != self.head], found)
        return found.value

    def _follow(self, pages: Pages, start: Cached | None, version: Version) -> Cached | None:
        """Apply the pages after `start`. Gives `None` if they are another history's, such as an earlier life's."""
        number, token = (start.name.number + 1, start.name.token) if start else (version.base, None)
        value, size = (start.value, start.size) if start else (None, 0)
        while number <= version.number:
            for _, body in pages.read(self.group, number, version.number + 1):
                previous, following, patch = loads(body)
                if previous != token:
                    return None
                number, token, value, size = number + 1, following, patched(value, patch), size + len(body)
        return Cached(version, value, size) if token == version.token else None

    def append(self, pages: Pages, value: Any, is_whole: bool = False) -> Version:
        """Make `value` the head. It must never be changed afterwards."""
        head, token = self.head, secrets.token_hex(8)
        if head is not None and not is_whole:
            patch = difference(self.read(pages, head), value)
            if patch is None:
                return self._keep(pages, head, value)
            body = dumps([head.token, token, patch])
            if (cost := self.cost + max(len(body), _LEAST_PATCH_COST)) <= self.size:
                pages.write(self.group, head.number + 1, body)
                self.cost = cost
                return self._keep(pages, Version(head.base, head.number + 1, token), value)
        number, body = head.number + 1 if head else self.first, dumps([None, token, [value]])
        pages.write(self.group, number, body)
        self.size, self.cost = len(body), 0
        return self._keep(pages, Version(number, number, token), value)

    def _keep(self, pages: Pages, head: Version, value: Any) -> Version:
        self.head = head
        pages.cache.put(pages.row.id, self.group, Cached(head, value, self.size + self.cost))
        return head

    def drop_before(self, pages: Pages, number: int) -> None:
        for each in range(self.first, number):
            pages.remove(self.group, each)
        self.first = max(self.first, number)

    def clear(self, pages: Pages) -> None:
        if self.head is not None:
            self.drop_before(pages, self.head.number + 1)
            self.head = None
