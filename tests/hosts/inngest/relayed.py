"""A `RelayHost` on the double, as the contract drives it. The double's time runs fast, so that relays pause briefly."""

import json
from contextlib import contextmanager
from unittest.mock import patch

import perdure
from perdure.hosts.inngest import RelayHost
from perdure.hosts.inngest.relay.state import Position
from tests.hosts.inngest.double import DAY
from tests.waiting import until


class Relayed:
    def __init__(self, server, machines, **options):
        self.server, self.machines, self.options = server, machines, options
        self.restart()

    def restart(self):
        self.host = RelayHost(self.server.client, self.machines, **self.options)
        self.server.serve(*self.host.functions)

    def runs(self, function, id=None, status=None):
        runs = [run for run in self.server.runs if run.function.id == f"tests-perdure-{function}"]
        return [run for run in runs if id in (None, run.event["data"].get("actorId")) and status in (None, run.status)]

    def events(self, kind, id=None):
        found = [each["data"] for each in self.server.events if each["name"] == f"perdure/{kind}"]
        return [data for data in found if id in (None, data["actorId"])]

    def post(self, *events):
        self.server.client.send_sync(list(events))

    def start(self, chart, id, input=None):
        self.post(self.host.start_message(chart, id, input))

    def send(self, id, event, event_id=None):
        """Wait until the event is in the mailbox, since events without numbers may overtake each other."""
        self.post(message := self.host.message(id, event, event_id))
        until(lambda: not any(run.event["data"] == message.data for run in self.runs("relay", id, "running")))

    def cancel(self, id):
        self.send(id, "xstate.stop")

    def saved(self, id):
        for run in reversed(self.runs("run", id)):
            outputs = [memo.get("data") for memo in list(run.memos.values()) if memo]
            for output in reversed([run.event["data"], *outputs]):
                if isinstance(output, dict) and output.get("position", {}).get("state"):
                    return Position(**output["position"]).saved
        return None

    def snapshot(self, id):
        saved = until(lambda: (saved := self.saved(id)) and saved.snapshot and saved)
        return self.host._setting.machine(saved.chart).restore(saved.snapshot)

    def result(self, id):
        ending = until(lambda: self.events("ended", id), 60)[-1]
        if ending["status"] == "stopped":
            raise perdure.InstanceCancelledError(id)
        if error := json.loads(ending["error_json"]):
            raise perdure.Failure(error["message"], error["type"], error["data"])
        return json.loads(ending["output_json"])


@contextmanager
def relayed(server, machines, clock=None, **options):
    server.speed, server.longest_run = 20, 30 * DAY
    now = clock.now if clock else lambda: int(server.now() * 1000)
    try:
        with patch("perdure.hosts.inngest.relay.wire.now", now):
            yield Relayed(server, machines, **options)
            assert not [run.error for run in server.runs if run.error]
    finally:
        server.reset()
