"""Faults to plant in the record of a run that passed, each with the words by which the checks must report it."""

from collections import Counter
from dataclasses import replace
from functools import partial

from tests.faults.check_ending import LONGEST_STALL
from tests.faults.growth import FEWEST_EVENTS
from tests.faults.hearts import HEARTS, SCHEDULED
from tests.faults.orders import PAYMENTS_AT_ONCE

BUSY = "0-a0"
IN_ROUND, IN_ENDING = {}, {}


def _listed_in(plants, words):
    def add(plant):
        plants[plant] = words
        return plant

    return add


in_round, in_ending = partial(_listed_in, IN_ROUND), partial(_listed_in, IN_ENDING)


def swap(items, first, second):
    one, other = items.index(first), items.index(second)
    items[one], items[other] = second, first


def first_applied(evidence):
    events = evidence.round.events
    return next(each for each in evidence.acknowledged if each[1] == "applied" and events[each[0]].type != "POST")


@in_round("lost: 0-a0's step")
def lose_an_event(evidence):
    evidence.accounts[BUSY].steps.pop(0)


@in_round("doubled: 0-a0's step")
def double_an_event(evidence):
    steps = evidence.accounts[BUSY].steps
    steps.append(steps[0])


@in_round("reordered: the numbered events in 0-a0")
def swap_numbered_events(evidence):
    swap(
        evidence.accounts[BUSY].steps,
        *(each.steps[0] for each in evidence.round.accounts[BUSY] if each.sequence_id in (1, 2)),
    )


@in_round("reordered: the events of sender 0 in 0-a0")
def swap_events_of_a_sender(evidence):
    events = [each for each in evidence.round.accounts[BUSY] if not each.sequence_id and each.sender == 0]
    swap(evidence.accounts[BUSY].steps, events[0].steps[0], events[1].steps[0])


@in_round("unexpected: 0-a0's step ADD/-2")
def keep_an_event_that_was_rolled_back(evidence):
    evidence.accounts[BUSY].steps.append("ADD/-2")


@in_round("doubled: event")
def acknowledge_twice(evidence):
    evidence.acknowledged.append(first_applied(evidence))


@in_round("lost: event")
def lose_an_acknowledged_commit(evidence):
    tag, _, version = first_applied(evidence)
    journal = evidence.accounts[evidence.round.events[tag].instance].journal
    journal[:] = [entry for entry in journal if entry[0] != version]


@in_round("'s effect")
def lose_an_effect(evidence):
    evidence.effects = [each for each in evidence.effects if each != evidence.effects[0]]


@in_round("ran under 2 keys")
def repeat_an_effect_under_another_key(evidence):
    evidence.effects.append((*evidence.effects[0][:2], "another"))


@in_round("shared: 2 effects")
def share_a_key(evidence):
    first, last = evidence.effects[0], evidence.effects[-1]
    evidence.effects = [(*each[:2], first[2]) if each == last else each for each in evidence.effects]


@in_round("reordered: the effects of 0-a0")
def swap_effects(evidence):
    first, second, *_ = dict.fromkeys(each for each in evidence.effects if each[0] == BUSY)
    swap(evidence.effects, first, second)


@in_round("lost: the child of 0-a0")
def lose_a_child(evidence):
    evidence.accounts = {id: it for id, it in evidence.accounts.items() if it.parent != BUSY}


@in_round("doubled: the application's row")
def double_an_own_row(evidence):
    evidence.own_rows.append(evidence.own_rows[0])


@in_round("stuck: 0-a0")
def leave_an_instance_open(evidence):
    evidence.accounts[BUSY].unfinished = "active"


@in_round("journal: 0-a0 does not replay")
def spoil_a_replay(evidence):
    evidence.accounts[BUSY].replays[99].pop()


@in_round("unexpected: instance 0-erased")
def keep_an_erased_order(evidence):
    evidence.typed["erased"] = evidence.typed["large"]


@in_round("stuck: 0-cancelled is done")
def finish_a_cancelled_order(evidence):
    evidence.typed["cancelled"].status = "done"


@in_round("that its guard refuses was applied")
def take_what_is_refused(evidence):
    evidence.outcomes["overreach"]["large"] = "applied"


@in_round("0-large has the approvals []")
def use_up_the_id_of_a_refused_event(evidence):
    evidence.typed["large"].context["approvals"].clear()


@in_round("lost: 0-large's event by key early")
def lose_a_held_event(evidence):
    evidence.typed["large"].context["hooks"].remove("early")


@in_round("doubled: the dead letter of 0-nobody/early")
def give_up_a_held_event_again_and_again(evidence):
    evidence.letters *= 20


@in_round("shared: a second order")
def share_a_correlation_key(evidence):
    evidence.outcomes["overreach"]["rival"] = "applied"


@in_round("reordered: the readings of 0-doomed")
def apply_readings_as_they_came(evidence):
    evidence.typed["doomed"].context["readings"].reverse()


@in_round("damaged: the document of 0-large")
def swap_pages_of_a_large_context(evidence):
    context = evidence.typed["large"].context
    context["document"] = context["document"][32_000:] + context["document"][:32_000]


@in_round("index: the orders over a bound")
def leave_the_index_behind(evidence):
    evidence.found["over a bound"].remove("0-large")


@in_round("index: it counts")
def count_an_erased_order(evidence):
    evidence.counted += 1


@in_round("early: 0-throttled")
def ignore_a_retry_after(evidence):
    evidence.sightings += [("0-throttled", "put-off", "1.0"), ("0-throttled", "quoted", "1.2")]


@in_round("the step reserve of 0-doomed gave another result")
def run_a_stored_step_again(evidence):
    evidence.sightings.append(("0-doomed", "token-of-reserve", "another"))


@in_round("the step charge of 0-doomed ran under 2 keys")
def repeat_a_step_under_another_key(evidence):
    evidence.sightings.append(("0-doomed", "key-of-charge", "another"))


@in_round("stream: the progress of 0-large")
def lose_progress(evidence):
    stream = evidence.typed["large"].stream
    stream.remove([item for item in stream if item.kind == "progress"][-2])


@in_round("stream: the changes of 0-large")
def stream_a_change_twice(evidence):
    evidence.typed["large"].stream.append(evidence.typed["large"].stream[0])


@in_round("audit: 0-paused")
def repeat_an_operators_action(evidence):
    evidence.audits["paused"].append(evidence.audits["paused"][0])


@in_round("audit: 0-erased")
def forget_who_erased(evidence):
    evidence.audits["erased"] = [replace(entry, by=None) for entry in evidence.audits["erased"]]


@in_round("during its pause")
def apply_an_event_in_a_pause(evidence):
    evidence.outcomes["finish"]["hook/paused"] = "applied"


@in_round(f"over the limit: {PAYMENTS_AT_ONCE + 1} payments ran")
def exceed_a_concurrency(evidence):
    evidence.earlier_attempts += [("payment", f"other{number}", 1, 2) for number in range(PAYMENTS_AT_ONCE + 1)]


@in_round("over the limit: 2 payments of c0")
def exceed_the_concurrency_of_a_key(evidence):
    evidence.earlier_attempts.append(next(each for each in evidence.attempts if each[:2] == ("payment", "c0")))


def two_lives(ending):
    """A life that took an event from a sender, and another life of its id."""
    id, number, _ = ending.touches[0]
    lives = {life.number: life for life in ending.findings.lives if life.id == id}
    return lives.pop(number), lives.popitem()[1]


@in_ending("mixed up: life")
def overwrite_a_life_with_another(ending):
    one, other = two_lives(ending)
    other.context = one.context


@in_ending("unexpected: in life")
def deliver_a_message_to_another_life(ending):
    one, other = two_lives(ending)
    other.context["steps"].append(f"REPORT/{one.number}")


@in_ending("step ALARM")
def lose_a_firing(ending):
    life, _ = two_lives(ending)
    life.context["steps"].remove(f"ALARM/{life.number}")


@in_ending("lost: in life")
def move_a_touch_to_another_life(ending):
    one, other = two_lives(ending)
    other.context["touches"], one.context["touches"] = one.context["touches"], []


@in_ending("doubled: touch")
def repeat_a_touch_in_another_life(ending):
    one, other = two_lives(ending)
    other.context["touches"] += one.context["touches"]


def pause_the_run(ending, beating=()):
    """Add a stretch after the end, in which only these hearts beat. All beat once it is over."""
    began = ending.findings.end
    ending.findings.end += LONGEST_STALL + 1
    ending.beats += [(heart, began + second) for heart in beating for second in range(LONGEST_STALL + 1)]
    ending.beats += [(heart, ending.findings.end) for heart in HEARTS]
    return began, ending.findings.end


@in_ending("stalled: heart-scheduled")
def stall_one_heart(ending):
    pause_the_run(ending, set(HEARTS) - {SCHEDULED})


@in_ending("stalled: heart-1")
def stop_a_heart_for_good(ending):
    pause_the_run(ending, HEARTS)
    ending.beats = [each for each in ending.beats if each[0] != "heart-1"]


@in_ending("the events of sender 1 in ledger-0")
def change_a_ledger(ending):
    ending.digests["ledger-0", "1"] = 0


@in_ending("under a rate")
def double_the_rate(ending):
    ending.paces += [ending.paces[-1] + 1 + tenth / 10 for tenth in range(10)]


@in_ending("unfair: the urgent job")
def ignore_priorities(ending):
    ending.findings.turns["urgent"] = Counter(behind=ending.findings.turns["urgent"].total())


@in_ending("readings were stale")
def ignore_the_reorder_window(ending):
    ending.findings.counts["stale"] = 4 * ending.findings.counts["rounds"]


@in_ending("damaged: ledger-0 under the last key")
def leave_a_row_under_the_old_key(ending):
    ending.problems["ledger-0"] = ["it needs another key"]


@in_ending("readable: the table journal")
def leave_a_row_unencrypted(ending):
    ending.readable.append("journal")


@in_ending("left over: the table entries")
def leave_a_row_of_an_erased_order(ending):
    ending.owners["entries"].add("0-erased")


@in_ending("ledger-1 was never trimmed")
def trim_nothing(ending):
    ending.first_versions["ledger-1"] = 1


@in_ending("growing: worker")
def leak_a_hundred_bytes_an_event(ending):
    ending.series["worker"] = [(events, 90 * 2**20 + 100 * events) for events in range(0, 4 * FEWEST_EVENTS, 2500)]


@in_ending("growing: database")
def keep_a_row_for_each_event(ending):
    ending.series["database"] = [(events, 15 * 2**20 + 40 * events) for events in range(250_000, 10**6, 2500)]
