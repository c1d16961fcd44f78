"""Instances that leave a secret in every place where the engine keeps data."""

import io
import subprocess
import sys

import psycopg

import perdure
from perdure.engine.backend import Backend, Undeliverable
from tests.engine.charts import expr

SECRET = "hunter2-secret"


def fetch(input, effect):
    effect.progress(input)
    raise perdure.Failure(effect.step("fetch", lambda: input))


def allowed(event):
    if "bad" in event:
        raise ValueError(event["bad"])
    return True


CHILD = perdure.load(
    {"id": "child", "initial": "a", "states": {"a": {"invoke": {"src": "fetch", "input": expr("input.text")}}}},
    actors={"fetch": fetch},
)
SPAWN = {"type": "@perdure.spawn", "src": "child", "input": {"text": expr("input.text")}, "detached": True}
PERSON = perdure.load(
    {
        "id": "person",
        "correlation_keys": {"ref": "context.ref"},
        "initial": "open",
        "output": expr("context.text"),
        "states": {
            "open": {
                "entry": SPAWN,
                "defer": ["LATER"],
                "on": {"NOTE": {"guard": "allowed", "context": {"note": expr("event.note")}}, "CLOSE": "closed"},
            },
            "closed": {"type": "final"},
        },
    },
    actors={"child": CHILD},
    guards={"allowed": allowed},
)


def plant(engine, id, secret=SECRET):
    note, key = {"type": "NOTE", "note": secret}, perdure.Key("person", "ref", id)
    engine.start("person", id, {"text": secret, "ref": id})
    engine.send(id, {"type": "NOTE", "note": secret * 5000}), engine.send(id, {"type": "LATER", "note": secret})
    engine.enqueue(id, {"type": "NOTE", "bad": secret})
    engine.work(until_idle=True)
    engine.edit(id, {"text": f"{secret}!"}, reason=secret)
    engine.send(id, note, sequence_id=5), engine.send(id, "CLOSE")
    engine.send(key, note, hold="1h")
    engine.send_later(id, note, after="1h"), engine.schedule(f"nightly {id}", "@daily", to=id, event=note)
    letters = [Undeliverable(f"{to}", ValueError(secret), perdure.Message(to, note), secret) for to in (id, key)]
    Backend(engine).add_dead_letters(letters)


def everything(engine):
    """All that a user can read."""
    instances = sorted((engine.get(each.id) for each in engine.list()), key=lambda each: each.id)
    details = [
        (each, each.context, [(it.steps, it.progress) for it in each.effects], list(engine.stream(each.id, timeout=0)))
        for each in instances
    ]
    return repr([details, engine.dead_letters(), engine.schedules()])


def exported(engine):
    engine.export_to(text := io.StringIO())
    return text.getvalue()


def is_stored(url, secret=SECRET):
    """Whether SQLite's files have it anywhere, or PostgreSQL's tables in any row."""
    if url.startswith("sqlite"):
        # Closing the file in this process would drop its locks.
        script = "import glob, sys; print(any(sys.argv[1].encode() in open(it, 'rb').read()"
        script += " for it in glob.glob(sys.argv[2])))"
        return (
            subprocess.check_output([sys.executable, "-S", "-c", script, secret, url.removeprefix("sqlite:///") + "*"])
            == b"True\n"
        )
    with psycopg.connect(url) as connection:
        tables = connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'perdure'").fetchall()
        return any(secret in str(connection.execute(f"TABLE perdure.{name}").fetchall()) for (name,) in tables)


def sql(engine, statement, *values):
    return engine._runtime.read(lambda session: session.query(statement, values))
