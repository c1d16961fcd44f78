"""The guarantees, checked for each life when all is over.

The pure transition function, run over each journal, says which effects there should have been.
"""

from collections import defaultdict
from itertools import combinations
from math import inf
from typing import NamedTuple

from perdure.durable.ids import child_id, digest
from tests.simulation import charts
from tests.simulation.record import MAX_RETRIES

_ORACLES = [charts.machines(lambda: True), charts.machines(lambda: False)]


class Arrival(NamedTuple):
    """A journal entry that took an event in. The key is the event's id."""

    version: int
    moment: int
    tag: str
    key: str


def key_of(life, effect_id):
    return f"{life.instance.execution_id}:{effect_id}"


def child_of(life, start):
    return life.children.get(child_id(life.id, start.id, start.token))


class Audit:
    def __init__(self, record):
        self.record, self.require = record, record.require
        # By life: its effects in order, each with its id.
        self.effects = defaultdict(list)
        # By life and key.
        self.arrivals = defaultdict(lambda: defaultdict(list))

    def run(self):
        for life in self.record.current.values():
            self.record.read_past(life)
        for life in self.record.lives:
            self.replay(life)
        self.check_arrivals()
        self.check_events()
        for life in self.record.lives:
            self.check_children(life)
            self.check_effects(life)
            self.check_results(life)
        self.check_keys()

    def replay(self, life):
        instance, snapshot, timers = life.instance, None, {}
        self.require(life.history == [entry for _, entry in life.journal], "once", life, "had entries rewritten")
        for moment, entry in life.journal:
            if entry.outcome == "operator":
                snapshot, timers = life.snapshots[entry.version], {}
                continue
            event = entry.event
            if snapshot and snapshot.release and event["type"] != "xstate.stop":
                event = snapshot.release
            elif "tag" in event:
                self.arrivals[life][entry.event_id].append(Arrival(entry.version, moment, event["tag"], entry.event_id))
                if (sent := self.record.sent.get(event["tag"])) and snapshot.status == "active":
                    self.require(
                        min(timers.values(), default=inf) > sent.time, "order", life, entry, "overtook a timer"
                    )
            self.require(timers.pop(event["type"], 0) <= entry.at, "timers", life, entry, "came early")
            steps = (
                machine.transition(snapshot, event, now=entry.at)
                if snapshot
                else machine.initial_transition(event["input"], now=entry.at)
                for machine in (each[instance.chart] for each in _ORACLES)
            )
            snapshot, effects = next((each for each in steps if each[0].state == entry.state), (None, ()))
            if snapshot is None:
                return self.require(False, "journal", life, entry, "does not follow from the entries before it")
            for position, effect in enumerate(effects):
                self.effects[life].append((f"{entry.version - 1}:{position}", effect))
                if effect.kind == "schedule_timer":
                    timers[effect.id] = entry.at + effect.delay
                elif effect.kind == "cancel_timer":
                    timers.pop(effect.id, None)
        rebuilt = life.snapshots[instance.version]
        self.require(snapshot == rebuilt == instance.snapshot, "journal", life, "does not replay to its stored state")

    def receiver(self, life, send):
        return life.parent if send.to == "parent" else self.record.current.get(send.target)

    def check_arrivals(self):
        """Each event came once, from a client or from a life that sent it to this one."""
        meant = defaultdict(set)
        for life in self.record.lives:
            for sender in (life, *life.children.values()):
                for effect_id, effect in self.effects[sender]:
                    if effect.kind == "send_event" and (effect.to == "parent") == (sender is not life):
                        receiver = self.receiver(life, effect) if sender is life else life
                        meant[receiver].add((effect.event["tag"], key_of(sender, effect_id)))
        for life, by_key in self.arrivals.items():
            for first, *repeats in by_key.values():
                self.require(not repeats, "once", first.tag, "was applied", 1 + len(repeats), "times")
                sent = self.record.sent.get(first.tag)
                is_clients = sent and (sent.message.instance_id, sent.message.event_id) == (life.id, first.key)
                self.require(is_clients or first[2:] in meant[life], "life", life, "was not meant to get", first)

    def check_events(self):
        """A client may repeat an event to a later life of the id, which cannot know it. Only the first is in line."""
        record, in_line = self.record, defaultdict(list)
        for tag, sent in record.sent.items():
            lives = [life for life in record.lives if life.id == sent.message.instance_id]
            arrivals = [(each, life) for life in lives for each in self.arrivals[life].get(tag, ())]
            if sent.outcome == "stale":
                entries = [entry for life in lives for _, entry in life.journal]
                is_skipped = any(entry.event.get("incident", {}).get("kind") == "gap" for entry in entries)
                self.require(is_skipped and not arrivals, "once", tag, "was called stale")
            elif not arrivals:
                is_excused = tag in record.given_up or sent.outcome == "failed"
                self.require(is_excused, "once", tag, "was acknowledged and lost")
            elif tag not in record.buried:
                earliest = min(each.moment for each, _ in arrivals)
                for arrival, life in arrivals:
                    in_line[life].append((arrival.version, sent, arrival.moment > earliest))
        for events in in_line.values():
            for (_, first, _), (_, second, is_repeat) in combinations(sorted(events, key=lambda each: each[0]), 2):
                one, other = first.message.sequence_id, second.message.sequence_id
                # An event with a number may be acknowledged long before its turn.
                is_in_order = one < other if one and other else other or second.acknowledged > first.first_sent
                self.require(is_in_order or is_repeat, "order", first.message, "overtook", second.message)

    def start_of(self, child, parent):
        """The id of the parent's effect that started this child, if there is one."""
        starts = (id for id, it in self.effects[parent] if it.kind == "start_actor" and child_of(parent, it) is child)
        return next((id for id in starts if digest(key_of(parent, id)) == child.instance.execution_id), None)

    def check_children(self, life):
        for child in life.children.values():
            self.require(self.start_of(child, life), "life", child, "was not started by", life)

    def lineage(self, life):
        """What an import has in common with the life that was exported, and so have the children that both start."""
        if life.parent:
            return self.lineage(life.parent), self.start_of(life, life.parent)
        return self.lineage(life.origin) if life.origin else life

    def check_keys(self):
        works, keys = set(), set()
        for life in self.record.lives:
            unasked = life.own_attempts.keys() - {effect_id for effect_id, _ in self.effects[life]}
            self.require(not unasked, "effects", life, unasked, "ran, but no transition asked for that")
            works.update((self.lineage(life), effect_id) for effect_id in life.own_attempts)
            keys.update(each.key for attempts in life.own_attempts.values() for each in attempts)
        self.require(len(keys) == len(works), "effects", "keys and effects are not one to one")

    def waived(self, life, effect_id):
        """The moment at which an operator gave an effect up."""
        for moment, entry in life.journal:
            type = entry.event["type"]
            if type == "perdure.skip" and entry.event["incident"].get("effect") == effect_id:
                return moment
            if type == "perdure.cancel" and int(effect_id.partition(":")[0]) < entry.version - 1:
                return moment
        return inf

    def passed(self, life, effect_id):
        """The moment from which an action holds nothing back."""
        succeeded = (each.ended for each in life.attempts(effect_id) if each.has_succeeded)
        return min([self.waived(life, effect_id), *succeeded])

    def arrival(self, life, effect_id, send):
        return next(iter(self.arrivals[self.receiver(life, send)].get(key_of(life, effect_id), ())), None)

    def first_start(self, life, effect_id, effect):
        if effect.kind == "send_event":
            arrival = self.arrival(life, effect_id, effect)
            return arrival.moment if arrival else inf
        if effect.kind == "start_actor" and (child := child_of(life, effect)):
            return child.journal[0][0]
        return min((each.began for each in life.attempts(effect_id)), default=inf)

    def check_effects(self, life):
        record = self.record
        barrier, last_message, actors, settling = 0, 0, {}, []
        for effect_id, effect in self.effects[life]:
            if effect.kind == "stop_actor" and effect.settle:
                settling += actors[effect.token]
            if effect.kind not in ("action", "start_actor", "send_event"):
                continue
            tag, key = effect.event["tag"] if effect.kind == "send_event" else None, key_of(life, effect_id)
            if tag and life.was_undone(record.first_stored.get((effect.target, key), inf)):
                continue  # the receiver has this key from the life that was exported, so this is a duplicate
            attempts, began = life.attempts(effect_id), self.first_start(life, effect_id, effect)
            for attempt in attempts:
                name = getattr(effect, "src", None) or effect.type
                is_same = (attempt.key, attempt.name, attempt.arguments) == (key, name, charts.arguments_of(effect))
                self.require(is_same, "effects", attempt, "is not", effect)
            is_excused = self.waived(life, effect_id) < inf or effect_id in life.held
            self.require(began < inf or is_excused or tag in record.given_up, "effects", life, effect, "never ran")
            self.require(began >= barrier, "order", life, effect_id, "began before an earlier action had succeeded")
            for other in settling if attempts else ():
                is_overtaken = other.ended > began and record.is_surely_leased(other, attempts[0].time)
                self.require(not is_overtaken, "settle", attempts[0], "overtook", other)
            if effect.kind == "action":
                barrier = max(barrier, self.passed(life, effect_id))
                self.require(barrier < inf, "effects", life, effect_id, "neither succeeded nor was given up")
            elif effect.kind == "start_actor":
                child = child_of(life, effect)
                of_child = [child.attempts(each) for each, _ in self.effects.get(child, ())]
                actors[effect.token] = attempts + [each for some in of_child for each in some if each.name == "weigh"]
            elif began < inf and tag not in record.buried:
                version = self.arrival(life, effect_id, effect).version
                self.require(version > last_message, "order", tag, "overtook an earlier message")
                last_message = version

    def check_results(self, life):
        starts = {effect.token: (key, effect) for key, effect in self.effects[life] if effect.kind == "start_actor"}
        for moment, entry in life.journal:
            if not entry.event["type"].startswith(("xstate.done.actor", "xstate.error.actor")):
                continue
            if entry.event["token"] not in starts:
                return self.require(False, "life", life, entry, "is from an actor that it did not start")
            (effect_id, start), error = starts[entry.event["token"]], entry.event.get("error")
            result = error["data"] if error else entry.event["output"]
            self.require(not error or error["type"] != "LeaseLostError", "lease", life, entry, "is a lost lease")
            if error and error["type"] == "Passing" and entry.outcome == "applied":
                self.require(result > MAX_RETRIES, "retries", life, entry, "came before the last retry")
            if start.src != "parcel" and isinstance(result, int):
                last = max(each.number for each in life.attempts(effect_id))
                self.require(result == last, "lease", life, entry, "is not from the last attempt,", last)
            elif start.src == "parcel" and not error and result != "skipped":
                child = child_of(life, start)
                passed = [self.passed(child, key) for key, it in self.effects.get(child, ()) if it.kind == "action"]
                self.require(
                    max(passed, default=inf) <= moment, "order", child, "gave its result before its last effect"
                )
