"""The steps and the progress of an effect, which are kept in pages until that effect ends.

A step is two pages with one number, so that listing the names reads no result.
"""

from collections.abc import Iterator

from perdure.chart.data import dumps, loads
from perdure.engine.instance.pages import Pages
from perdure.engine.instance.tasks import StoredTask
from perdure.engine.store.base import Session

MAX_STEPS = 10_000


def add_step(pages: Pages, task: StoredTask, name: str, result: str) -> int:
    """Returns the step's number."""
    pages.write(f"steps {task.id}", task.steps, dumps(name))
    pages.write(f"results {task.id}", task.steps, result)
    task.steps += 1
    return task.steps - 1


def keep_last_progress(pages: Pages, task: StoredTask, progress: str) -> None:
    pages.write(f"progress {task.id}", 0, progress)


def drop(pages: Pages, task: StoredTask) -> None:
    """The task has left its instance's agenda."""
    for number in range(task.steps):
        pages.remove(f"steps {task.id}", number)
        pages.remove(f"results {task.id}", number)
    if task.reported:
        pages.remove(f"progress {task.id}", 0)


def names(session: Session, instance: str, effect_id: str) -> Iterator[tuple[str, int]]:
    """Each with its number, in the order in which they were stored."""
    first = 0
    while page := session.pages(instance, f"steps {effect_id}", first, 2 * MAX_STEPS):
        yield from ((loads(body), number) for number, body in page)
        first = page[-1][0] + 1


def result(session: Session, instance: str, effect_id: str, number: int) -> str | None:
    return next((body for _, body in session.pages(instance, f"results {effect_id}", number, number + 1)), None)


def last_progress(session: Session, instance: str, effect_id: str) -> str | None:
    return next((body for _, body in session.pages(instance, f"progress {effect_id}", 0, 1)), None)


def last_names(pages: Pages, task: StoredTask, count: int) -> list[str]:
    first = max(task.steps - count, 0)
    found = pages.session.pages(pages.row.id, f"steps {task.id}", first, task.steps) if task.steps else ()
    return [loads(body) for _, body in found]


def progress_in(pages: Pages, task: StoredTask) -> str:
    """As `last_progress`, within a commit, which may be the one that stores it."""
    group = f"progress {task.id}"
    return pages.written.get((group, 0)) or last_progress(pages.session, pages.row.id, task.id) or "null"
