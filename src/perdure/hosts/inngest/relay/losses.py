"""Telling whoever waits for a run that Inngest has given it up, or that an operator has cancelled it."""

import inngest

from perdure.chart.data import dumps
from perdure.core.calling import failure_data
from perdure.core.effects import error_event
from perdure.durable.attempts import AttemptOutcome
from perdure.durable.ids import digest
from perdure.errors import Failure
from perdure.hosts.inngest.relay import wire
from perdure.hosts.inngest.relay.ids import GATES, HOLD, hold
from perdure.hosts.inngest.relay.state import Carried
from perdure.hosts.inngest.relay.wire import LIMITS, Events, Message
from perdure.hosts.inngest.relay.worker import ending
from perdure.hosts.turns.state import Data
from perdure.hosts.turns.wire import encode_outcome, small_error


def result_message(attempt: Data, text: str) -> Message:
    """`attempt` is the data of the event that started an invoked function."""
    id = attempt["actorId"]
    return Message(id, digest(f"{attempt['execution']}:{attempt['job']}"), text, wire.now(), "results", sender=id)


def news_of_loss(notice: Data, events: Events) -> list[inngest.Event]:
    """`notice` is the data of Inngest's own event about the run."""
    trigger, cause = inngest.Event.model_validate(notice["event"]), notice.get("error") or {}
    reason = f"Inngest ended run {notice['run_id']}: {cause.get('message') or 'it was cancelled'}"
    if trigger.name == events.named("message"):
        # A relay fails only in a long outage. A second one is likely to outlast that.
        again = inngest.Event(name=trigger.name, data={**trigger.data, "is_second": True})
        return [events.undelivered(Message.read(trigger), reason) if "is_second" in trigger.data else again]
    if trigger.name in map(events.named, GATES):
        id, until = str(trigger.data["actorId"]), int(str(trigger.data.get("until", 0)))
        news = [hold(events, id, trigger.name.rpartition("/")[2], until)] if until > wire.now() else []
        # A hold sleeps for days after it has passed its start on, so one that fails later has done that.
        if "position" in trigger.data and (not until or wire.now() < until - HOLD + 4 * wire.DAY):
            news.append(
                events.dead_letter(id, {"type": "xstate.init"}, f"the start may be lost; {reason}", notice["run_id"])
            )
        return news
    if trigger.name == events.named("attempt"):
        token, number = str(trigger.data["job"]).split(":")
        text = encode_outcome(token, int(number), AttemptOutcome.unfit(Failure(reason, "RunLostError")), LIMITS)
        return [events.relay(result_message(dict(trigger.data), text))]
    position = Carried.read(trigger).position
    saved, error = position.saved, small_error(failure_data(Failure(reason, "RunLostError")))
    news = [] if position.has_ended else [ending(events, saved, "error", None, error)]
    if (parent := saved.parent) and not position.has_ended:
        text = dumps({"child": str(parent["token"]), "event": error_event(parent["actor"], parent["token"], error)})
        report = Message(parent["id"], digest(f"{saved.execution}:lost"), text, wire.now(), "results", sender=saved.id)
        news.append(events.relay(report))
    return [*news, events.about(saved.id, "closed", {"at": wire.now()}, saved.execution)]
