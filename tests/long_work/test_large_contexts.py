"""An event costs what it changes."""

import io
import json
import random
from dataclasses import dataclass, field

import psycopg
import pytest

import perdure
from perdure.engine.instance import contexts
from perdure.engine.store.postgres import PostgresSession
from perdure.engine.store.sqlite import SqliteSession


@pytest.fixture
def written(monkeypatch):
    """The characters of each commit."""
    sizes = []

    def spy(write):
        def counted(session, changes):
            sizes.append(sum(len(str(each.row)) + len(str(each.added)) for each in changes))
            return write(session, changes)

        return counted

    for session in (SqliteSession, PostgresSession):
        monkeypatch.setattr(session, "write", spy(session.write))
    return sizes


def loaded(add, same):
    on = {"Say": {"actions": {"type": "@xstate.assign", "context": add}}, "Same": {"context": same}}
    chart = {
        "id": "chat",
        "context": {"count": 0, "messages": [], "last": None},
        "initial": "a",
        "states": {"a": {"on": on}},
    }
    return perdure.load(chart)


def appended(context, event):
    return [*context["messages"], {"text": event["text"]}]


@dataclass
class Chat:
    count: int = 0
    messages: list[dict[str, str]] = field(default_factory=list)


@dataclass
class Say:
    text: str


def typed():
    chart = perdure.Chart("chat", Chat)
    state = chart.state("a")
    state.on("Same").update(lambda chat, event: Chat(chat.count, list(chat.messages)))

    @state.on(Say)
    def add(chat: Chat, event: Say):
        chat.messages.append({"text": event.text})
        chat.count += 1

    return chart


def with_message(context, event):
    return {"count": context["count"] + 1, "messages": appended(context, event)}


def unchanged(context):
    return context


def same_messages(context):
    return context["messages"]


CHARTS = {
    "function": lambda: loaded(with_message, unchanged),
    "field": lambda: loaded({"messages": appended}, {"messages": same_messages}),
    "typed": typed,
}


@pytest.mark.parametrize(("kind", "size"), [("function", 55_000), ("field", 5500), ("typed", 5500)])
def test_sixty_messages_write_little_more_than_themselves(engines, written, kind, size):
    engine, dice = engines(CHARTS[kind]()), random.Random(1)
    texts = [dice.randbytes(size // 2).hex() for _ in range(60)]
    engine.start("chat", "c")
    for text in texts:
        engine.send("c", {"type": "Say", "text": text})
    assert sum(written) < 60 * (3 * size + 65_000) < 15_000_000
    engine.send("c", "Same")
    assert written[-1] < 2000
    reader = engines()
    assert [each["text"] for each in reader.get("c").context["messages"]] == texts
    assert [each["text"] for each in reader.snapshot_at("c", 31).context["messages"]] == texts[:30]
    assert not reader.verify().problems


def test_any_change_of_a_large_context_comes_back_whole_also_in_sql(engines, url, monkeypatch):
    monkeypatch.setattr(contexts, "_CHUNK", 2000)
    monkeypatch.setattr(contexts, "_END", 1 << 22)  # so that the free numbers run out
    dice, current = random.Random(2), {"a": [], "text": "", "z": []}

    def replaced():
        return current

    engine = engines(loaded(replaced, {}))
    engine.start("chat", "c")
    for round in range(80):
        current = json.loads(json.dumps(current))
        for _ in range(dice.choice([1, 1, 30])):
            items = current[dice.choice("az")]
            items.insert(
                dice.choice([0, len(items) // 2, len(items)]), '!é"' * dice.randrange(200) + str(dice.random())
            )
        if round % 25 == 24:
            del current["a"][1:], current["z"][1:]
        current["text"] = "!" * dice.choice([9000, 9001, 0])
        engine.send("c", "Say")
        assert engine.get("c").context.items() >= current.items()
    current["text"] = "x" * 70_000
    engine.send("c", "Say")
    if url.startswith("postgres"):
        with psycopg.connect(url) as connection:
            [(data,)] = connection.execute("SELECT data FROM perdure.state").fetchall()
    else:
        data = json.loads(engine._runtime.read(lambda session: session.query("SELECT data FROM perdure_state"))[0][0])
    assert data == engine.get("c").context and not engine.verify().problems
    engine.export_to(text := io.StringIO())
    with perdure.Engine("sqlite://") as other:
        other.import_from(io.StringIO(text.getvalue()))
        assert other.get("c").context == data
