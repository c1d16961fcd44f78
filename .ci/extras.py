"""The least use of each extra, as `python extras.py EXTRA [ADDRESS]`, in an environment that has only that one."""

import asyncio
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import perdure

OPEN = {"on": {"SHUT": "shut", "RING": {"actions": {"type": "@xstate.emit", "event": {"type": "SHUT"}}}}}
CHART = {"id": "door", "initial": "open", "states": {"open": OPEN, "shut": {"type": "final", "output": "closed"}}}
DOOR = perdure.load(CHART)


def shut_a_door(url="sqlite:///doors.db", **options):
    with perdure.Engine(url, [DOOR], **options) as engine:
        engine.send("front", "SHUT", start="door")
        assert engine.result("front", 30) == "closed"


def pass_an_event_through(url):
    from perdure.sources import Consumer, Publisher

    with (
        closing(Publisher(url)) as publisher,
        perdure.Engine("sqlite:///doors.db", [DOOR], on_emit=publisher) as engine,
    ):
        engine.send("front", "RING", start="door")
        for part in engine.work, (consumer := Consumer(engine, url)).run:
            (thread := threading.Thread(target=part, daemon=True)).start()
        assert engine.result("front", 60) == "closed"
        consumer.stop()
        thread.join()


def diagram():
    from perdure.analysis import draw

    assert 'data-state="door.shut"' in draw(DOOR, "svg")


def django():
    import django
    from django.conf import settings
    from django.core.management import call_command

    settings.configure(
        INSTALLED_APPS=["perdure.django"],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "doors.db"}},
        PERDURE={"CHARTS": ["__main__.DOOR"]},
    )
    django.setup()
    call_command("migrate")
    from perdure.django import engine

    engine.send("front", "SHUT", start="door")
    assert engine.get("front").state == "shut"


def encryption():
    shut_a_door(encryption_keys=[os.urandom(32)])


def inngest():
    import inngest

    from perdure.hosts.inngest import RelayHost

    functions = RelayHost(inngest.Inngest(app_id="doors", is_production=False), [DOOR]).functions
    assert functions and all(each.get_config("http://127.0.0.1/api/inngest") for each in functions)


def telemetry():
    from prometheus_client import REGISTRY

    shut_a_door(telemetry=True)
    assert REGISTRY.get_sample_value("perdure_events_total", {"chart": "door", "outcome": "applied"})


def temporalio(address):
    from temporalio.client import Client

    from perdure.hosts.temporal import MachineClient, create_worker

    async def run():
        client = await Client.connect(address)
        async with create_worker(client, task_queue="doors", machines=[DOOR]):
            doors = MachineClient(client, task_queue="doors")
            await doors.start("door", "front")
            await doors.send("front", "SHUT")
            return await doors.result("front")

    assert asyncio.run(run()) == "closed"


def testing():
    from hypothesis import find

    from perdure.analysis import random_paths

    assert "SHUT" in repr(find(random_paths(DOOR), lambda path: path.snapshot.state == "shut"))


def web():
    Path("door.json").write_text(json.dumps(CHART))
    command = [sys.executable, "-m", "perdure", "serve", "--chart", "door.json", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as service:
        try:
            site = next(found[0] for line in service.stdout if (found := re.search(r"http://127[\d.:]+", line)))
            for path, words in ("ui/charts/door", "door.shut"), ("openapi.json", "/instances"), ("metrics", "perdure_"):
                assert words in build_opener(ProxyHandler({})).open(f"{site}/{path}", timeout=60).read().decode()
        finally:
            service.terminate()


USES = {
    **{use.__name__: use for use in (diagram, django, encryption, inngest, telemetry, temporalio, testing, web)},
    **dict.fromkeys(("kafka", "rabbitmq", "sqs"), pass_an_event_through),
    "postgres": shut_a_door,
}

if __name__ == "__main__":
    USES[sys.argv[1]](*sys.argv[2:])
