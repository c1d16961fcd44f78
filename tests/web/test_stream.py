import json

from perdure.web import create_app, waiting
from tests.long_work.test_streams import SAID, talker, two_attempts
from tests.waiting import working
from tests.web.serving import problem


def messages(lines):
    fields = {}
    for line in lines:
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        elif "data" in fields:
            yield fields["event"], fields["id"], json.loads(fields.pop("data"))


def test_a_stream_follows_another_engine_and_resumes_anywhere(client, engine, engines):
    with client.stream("GET", "/instances/o/stream") as response:
        live = messages(response.iter_lines())
        seen = [next(live)]
        engines().send("o", {"type": "RING", "text": "a\n\ndata: b\u2028c"})
        seen += [next(live) for _ in range(3)]
        with working(engine):
            engine.send("o", "PAY")
            seen += live
    assert [name for name, _, _ in seen] == ["change", "emit", "emit", "change", "change", "change", "end"]
    assert seen[2][2] == {"type": "RANG", "n": 2}
    assert seen[3][2]["event"]["text"] == "a\n\ndata: b\u2028c"

    def resume(id):
        return client.get("/instances/o/stream", headers={"Last-Event-ID": id})

    for position, (_, id, _) in enumerate(seen[:-2], 1):
        assert list(messages(resume(id).iter_lines())) == seen[position:]
    assert resume(seen[-1][1]).status_code == 204
    problem(resume("99"), 409)
    problem(resume("x"), 422)


def test_a_long_journal_comes_whole_and_the_stream_ends_with_its_client(lite, serve):
    lite.send_many([("o", {"type": "NOTE", "note": n}) for n in range(250)])
    with serve(create_app(lite)).stream("GET", "/instances/o/stream?after=1") as response:
        live = messages(response.iter_lines())
        assert [next(live)[2]["event"]["note"] for _ in range(250)] == list(range(250))


def test_an_idle_stream_is_kept_alive_until_the_server_closes(lite, serve, monkeypatch):
    monkeypatch.setattr(waiting, "KEEP_ALIVE_SECONDS", 0)
    app = create_app(lite)
    with serve(app).stream("GET", "/instances/o/stream?after=1") as response:
        lines = response.iter_lines()
        assert ":" in lines
        app.state.closing.set()
        assert list(messages(lines)) == []


def test_a_stream_for_end_users_has_progress_and_no_payloads(engines, serve):
    engine = engines(talker(two_attempts))
    engine.start("job", "j", {"private": 1})
    engine.work(until_idle=True)
    client, path = serve(create_app(engine)), "/instances/j/stream?kind=progress&kind=emit"
    seen = list(messages((response := client.get(path)).iter_lines()))
    assert [data["data"] for name, _, data in seen if name == "progress"] == SAID and "private" not in response.text
    assert seen[3][2] == {"data": {"after": "b"}, "effect_id": "0:0", "function": "work", "attempt": 2, "number": 1}
    assert list(messages(client.get(path, headers={"Last-Event-ID": seen[4][1]}).iter_lines())) == seen[5:]
    assert list(messages(client.get(f"{path}&after={seen[4][1]}").iter_lines())) == seen[5:]
    assert client.get(path, headers={"Last-Event-ID": seen[-1][1]}).status_code == 204
    problem(client.get("/instances/j/stream?kind=all"), 422)
