"""What a running function asks of its instance. Neither request changes anything once the attempt's lease is lost."""

from perdure.chart.data import dumps
from perdure.core.effects import StartActor
from perdure.durable import rules
from perdure.engine.commit.requests import Request
from perdure.engine.instance import leases, steps
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.store import progress


class _UnderLease(Request):
    is_bookkeeping = True
    may_decide = False

    def __init__(self, id: str, lease: str, task_id: str) -> None:
        self.instance, self.lease, self.task_id = id, lease, task_id


class SaveStep(_UnderLease):
    """The result is the step's number, or `None` if the lease is lost."""

    name: str
    text: str

    def apply(self, instance: LoadedInstance) -> int | None:
        task = leases.task_under(instance, self.lease, self.task_id)
        return None if task is None else steps.add_step(instance.pages, task, self.name, self.text)


class AddProgress(_UnderLease):
    """The `items` are JSON texts, and follow the `before` that their attempt has sent already."""

    attempt: int
    # Tells this attempt's progress from any other's.
    sender: int
    before: int
    items: list[str]

    def apply(self, instance: LoadedInstance) -> None:
        task, count = leases.task_under(instance, self.lease, self.task_id), self.before + len(self.items)
        if task is None or (isinstance(task.effect, StartActor) and not rules.is_wanted(instance, task)):
            return
        if task.reported and task.reported[0] == self.sender and task.reported[1] >= count:
            return  # A commit whose outcome was unknown is made again.
        task.reported = (self.sender, count)
        steps.keep_last_progress(instance.pages, task, self.items[-1])
        instance.agenda.progress_count += len(self.items)
        body = f"[{dumps([task.id, task.name, self.attempt, self.before])},[{','.join(self.items)}]]"
        row = (instance.id, instance.version, instance.agenda.progress_count, progress.kept_until(instance.now), body)
        instance.added.append(("progress", row))
        instance.pages.budget.bytes_left -= len(body)
