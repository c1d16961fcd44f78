"""The invoked functions of one instance whose turn has come.

Those that are running are in the row, with a few more. The rest of a wide fan-out is parked in pages, a block of tokens
to each, and the row has only a summary of each page. So a commit costs what it touches.
"""

from collections.abc import Iterable
from typing import NamedTuple

from perdure.chart.data import dumps, loads
from perdure.core.effects import StartActor
from perdure.engine.instance import steps
from perdure.engine.instance.pages import Pages
from perdure.engine.instance.tasks import StoredTask, TaskEncoder, decode_tasks
from perdure.engine.store.base import Session

BLOCK_SIZE = 64
_GROUP = "actors"
# A summary names only the first few limit keys, so that the row stays small. The others come up as those go.
_KEYS_A_BLOCK = 4


class Need(NamedTuple):
    """Tasks that wait to be claimed: their function, whether they have lost a lease, and when the first is due."""

    function: str | None
    is_recovered: bool
    due: int
    limit_keys: str = ""


class Summary(NamedTuple):
    """Of a page: how many of its actors have not ended, whether one of those is not detached, and what waits."""

    unended: int
    has_attached: bool
    needs: list[Need]


def token_of(task: StoredTask) -> int:
    assert isinstance(task.effect, StartActor)
    return task.effect.token


def _is_attached(task: StoredTask) -> bool:
    return not (task.has_ended or getattr(task.effect, "detached", False))


class Actors:
    """By token. Asking for a parked actor brings its block into `loaded`."""

    __slots__ = ("loaded", "pages", "parked")

    pages: Pages

    def __init__(self) -> None:
        self.loaded: dict[int, StoredTask] = {}
        self.parked: dict[int, Summary] = {}

    def __len__(self) -> int:
        """A parked block counts as one."""
        return len(self.loaded) + len(self.parked)

    def __setitem__(self, token: int, task: StoredTask) -> None:
        self.loaded[token] = task

    def __delitem__(self, token: int) -> None:
        if self.get(token):
            steps.drop(self.pages, self.loaded.pop(token))

    def get(self, token: int) -> StoredTask | None:
        if token not in self.loaded and token // BLOCK_SIZE in self.parked:
            self.load(token // BLOCK_SIZE)
        return self.loaded.get(token)

    def values(self) -> Iterable[StoredTask]:
        for block in list(self.parked):
            self.load(block)
        return self.loaded.values()

    def load(self, block: int) -> list[StoredTask]:
        tasks = decode_tasks(loads(self.pages.take(_GROUP, block, block + 1)[0]))
        del self.parked[block]
        self.loaded.update((token_of(task), task) for task in tasks)
        return tasks

    def peek(self, session: Session, instance: str) -> list[StoredTask]:
        """All of them, for a reader. It does not insist on the row's moment, since a wide fan-out never holds still."""
        found, blocks = dict[int, StoredTask](), sorted(self.parked)
        while blocks and (pages := session.pages(instance, _GROUP, blocks[0], blocks[-1] + 1)):
            found.update((token_of(task), task) for _, body in pages for task in decode_tasks(loads(body)))
            blocks = [block for block in blocks if block > pages[-1][0]]
        return list((found | self.loaded).values())

    def count_unended(self) -> int:
        return sum(not it.has_ended for it in self.loaded.values()) + sum(it.unended for it in self.parked.values())

    def has_attached(self) -> bool:
        """Whether an actor that is not detached has yet to end."""
        return any(map(_is_attached, self.loaded.values())) or any(each.has_attached for each in self.parked.values())

    def park(self, encoder: TaskEncoder, keep: int) -> None:
        """Park the actors that are not running, but for the `keep` that are needed first."""
        idle = [task for task in self.loaded.values() if not task.lease]
        idle.sort(key=lambda task: (task.due, token_of(task)))
        blocks: dict[int, list[StoredTask]] = {}
        for task in idle[keep:]:
            blocks.setdefault(token_of(task) // BLOCK_SIZE, []).append(task)
        for block, tasks in blocks.items():
            tasks = sorted(tasks + (self.load(block) if block in self.parked else []), key=token_of)
            dues: dict[tuple[str, bool], dict[str, int]] = {}
            for task in tasks:
                del self.loaded[token_of(task)]
                if task.stage == "waiting":
                    by_key = dues.setdefault((task.name, task.losses > 0), {})
                    by_key[task.limit_keys] = min(task.due, by_key.get(task.limit_keys, task.due))
            needs = [
                Need(name, is_recovered, by_key[keys], keys)
                for (name, is_recovered), by_key in dues.items()
                for keys in sorted(by_key, key=by_key.__getitem__)[:_KEYS_A_BLOCK]
            ]
            self.parked[block] = Summary(sum(not it.has_ended for it in tasks), any(map(_is_attached, tasks)), needs)
            self.pages.write(_GROUP, block, dumps(encoder.for_page(tasks)))
