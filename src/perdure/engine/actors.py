"""The functions of one instance whose turn has come, and which run side by side.

Those that are running are in the row, with a few more. The rest of a wide fan-out is parked in pages, a block of tokens
to each, and the row has only a summary of each page. So a commit costs what it touches.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from perdure.chart.data import dumps, loads
from perdure.core.effects import StartActor
from perdure.engine.pages import Pages
from perdure.engine.tasks import Task, TaskCodec, unpack

BLOCK_SIZE = 64
_GROUP = "actors"


class Need(NamedTuple):
    """Tasks that wait to be claimed: their function, whether they have lost a lease, and when the first is due."""

    name: str
    is_recovered: bool
    due: int


class Summary(NamedTuple):
    """Of a page: how many of its actors have not ended, whether one of those is not detached, and what waits."""

    unended: int
    has_attached: bool
    needs: list[Need]


def is_waiting(task: Task) -> bool:
    return not (task.lease or task.ended or task.held)


def _token(task: Task) -> int:
    assert isinstance(task.effect, StartActor)
    return task.effect.token


def _is_attached(task: Task) -> bool:
    return not (task.ended or getattr(task.effect, "detached", False))


class Actors:
    """By token. Asking for a parked actor brings its block into `loaded`."""

    __slots__ = ("loaded", "pages", "parked")

    def __init__(self) -> None:
        self.loaded: dict[int, Task] = {}
        self.parked: dict[int, Summary] = {}
        self.pages: Pages | None = None

    def __bool__(self) -> bool:
        return bool(self.loaded or self.parked)

    def add(self, task: Task) -> None:
        self.loaded[_token(task)] = task

    def get(self, token: int) -> Task | None:
        if token not in self.loaded and token // BLOCK_SIZE in self.parked:
            self.load(token // BLOCK_SIZE)
        return self.loaded.get(token)

    def pop(self, token: int) -> Task | None:
        return self.get(token) and self.loaded.pop(token)

    def every(self) -> Iterator[Task]:
        for block in list(self.parked):
            self.load(block)
        return iter(self.loaded.values())

    def load(self, block: int) -> list[Task]:
        assert self.pages
        tasks = unpack(loads(self.pages.take(_GROUP, block, block + 1)[0]), None)
        del self.parked[block]
        for task in tasks:
            self.add(task)
        return tasks

    def count_unended(self) -> int:
        return sum(not task.ended for task in self.loaded.values()) + sum(it.unended for it in self.parked.values())

    def has_attached(self) -> bool:
        """Whether an actor that is not detached has yet to end."""
        return any(map(_is_attached, self.loaded.values())) or any(each.has_attached for each in self.parked.values())

    def read_summaries(self, data: list[Any]) -> None:
        self.parked = {block: Summary(count, flag, list(map(Need._make, needs))) for block, count, flag, needs in data}

    def summaries(self) -> list[Any]:
        return [(block, *self.parked[block]) for block in sorted(self.parked)]

    def park(self, codec: TaskCodec, keep: int) -> None:
        """Park the actors that are not running, but for the `keep` that are needed first."""
        self.pages = codec.pages
        idle = [task for task in self.loaded.values() if not task.lease]
        idle.sort(key=lambda task: (task.due, _token(task)))
        blocks: dict[int, list[Task]] = {}
        for task in idle[keep:]:
            blocks.setdefault(_token(task) // BLOCK_SIZE, []).append(task)
        for block, tasks in blocks.items():
            tasks = sorted(tasks + (self.load(block) if block in self.parked else []), key=_token)
            dues: dict[tuple[str, bool], int] = {}
            for task in tasks:
                del self.loaded[_token(task)]
                if is_waiting(task):
                    key = (task.name, task.losses > 0)
                    dues[key] = min(task.due, dues.get(key, task.due))
            needs = [Need(*key, due) for key, due in dues.items()]
            self.parked[block] = Summary(sum(not it.ended for it in tasks), any(map(_is_attached, tasks)), needs)
            codec.pages.write(_GROUP, block, dumps(codec.pack(tasks, is_for_row=False)))
