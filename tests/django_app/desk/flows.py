"""Charts whose functions use the ORM."""

import asyncio

from asgiref.sync import sync_to_async
from django.db import connection, transaction
from pydantic import BaseModel

import perdure
from perdure.django import engine
from tests.django_app.desk.models import Note

opened = {"initial": "ajar", "states": {"ajar": {}}, "after": {"1h": "gone"}}
door = perdure.load(
    {
        "id": "door",
        "initial": "shut",
        "states": {"shut": {"on": {"OPEN": "open"}}, "open": opened, "gone": {"type": "final"}},
    }
)


class Named(BaseModel):
    name: str = "x"
    notes: int = -1


def note(it, kind):
    Note.objects.create(text=f"{it.name} {kind}")


# Every kind of function, once.
every = perdure.Chart("every", Named)
idle, plain, awaited, done = every.state("idle"), every.state("plain"), every.state("awaited"), every.final("done")


@idle.after(0, to=plain, when=lambda it: Note.objects.filter(text="go").exists())
def count_notes(it: Named):
    it.notes = Note.objects.count()


@plain.entry
def action(it: Named):
    transaction.on_commit(lambda: note(it, "action"))
    engine.send(f"door of {it.name}", "OPEN", start=door)


@plain.invoke
def actor(it: Named):
    note(it, "actor")


@awaited.entry
async def async_action(it: Named):
    await Note.objects.acreate(text=f"{it.name} async action")


@awaited.invoke
async def async_actor(it: Named):
    await asyncio.sleep(0)
    await Note.objects.acreate(text=f"{it.name} async actor")


def emitted(event):
    Note.objects.create(text=f"{event['name']} emit")


actor.done(to=awaited)
async_actor.done(to=done).emit(lambda it, _: {"type": "Done", "name": it.name})
KINDS = ["action", "actor", "async action", "async actor", "emit"]


def others_busy():
    """On PostgreSQL, how many connections of the ORM's are open while this one is."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_lock_shared(16), pg_sleep(0.03)")
        cursor.execute("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND objid = 16")
        return cursor.fetchone()[0]


crowd = perdure.Chart("crowd", Named)
late, both = crowd.state("late"), crowd.parallel("both")
both.done(to=crowd.final("done"))
in_threads, on_loop = both.state("in_threads"), both.state("on_loop")


@in_threads.state("running").invoke_each(lambda it: list(range(20)), concurrency=20)
def call(it: Named, item: int) -> int:
    return others_busy()


@on_loop.state("running").invoke_each(lambda it: list(range(20)), concurrency=20)
async def await_call(it: Named, item: int) -> int:
    return await sync_to_async(others_busy)()


@late.invoke_each(lambda it: list(range(6)), concurrency=6, timeout="20ms", retry=0)
async def time_out(it: Named, item: int) -> int:
    """Each is cancelled in the middle of a query, or while it waits to connect, and must still give its share back."""
    return await sync_to_async(others_busy)()


time_out.collect(to=both)


def keep_most(it: Named, counts: list[int]):
    it.notes = max(it.notes, *counts)


call.done(to=in_threads.final("done")).update(keep_most)
await_call.done(to=on_loop.final("done")).update(keep_most)

clumsy = perdure.Chart("clumsy", Named)


@clumsy.state("trying").invoke(retry=3)
def stumble(it: Named, effect: perdure.EffectInfo):
    note(it, f"attempt {effect.attempt}")
    if effect.attempt == 1:
        raise RuntimeError("after a write")
    if effect.attempt == 2:
        with connection.cursor() as cursor:
            cursor.execute("SELECT * FROM nowhere")


stumble.done(to=clumsy.final("done"))

keyed = perdure.Chart("keyed", Named, correlation_keys={"name": "name"})
keyed.state("waiting").on("END", to=keyed.final("done"))

parent = perdure.Chart("parent", Named)
parent.state("waiting").invoke_child(every).done(to=parent.final("done"))

# A test says what this chart's functions do, by their names.
hooks = {}
hooked = perdure.Chart("hooked", Named)
resting, busy = hooked.state("resting"), hooked.state("busy")
resting.on("WORK", to=busy)
resting.on("AWAIT", to=(awaiting := hooked.state("awaiting")))
hooked.on("LEAVE", to=resting)


def hook(name, it):
    return hooks.get(name, lambda it: None)(it)


@hooked.on("COUNT")
def update(it: Named):
    hook("update", it)
    it.notes += 1


@busy.invoke
def work(it: Named):
    hook("work", it)


@awaiting.invoke
async def await_work(it: Named):
    await sync_to_async(hook)("work", it)


@work.done(to=hooked.final("done"))
def finish(it: Named):
    hook("finish", it)


stepped = perdure.Chart("stepped", Named)


@stepped.state("working").invoke(retry={"max_retries": 1, "base_delay": 0})
async def take_steps(it: Named, effect: perdure.EffectInfo):
    effect.progress(effect.attempt)
    await effect.astep("note", sync_to_async(note), it, f"step of attempt {effect.attempt}")
    assert effect.attempt > 1


take_steps.done(to=stepped.final("done"))
