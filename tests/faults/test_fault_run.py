from copy import deepcopy
from dataclasses import replace

import pytest

from tests.faults import run
from tests.faults.check import LONGEST_STALL, violations
from tests.faults.hearts import HEARTS, SCHEDULED
from tests.faults.plan import Sizes

SHORT = Sizes(events=2000, instances=200, kills=12, restarts=2, failovers=1, freezes=2, silences=1)
BUSY = "a0"

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("faults")]


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return run.run(SHORT, tmp_path_factory.mktemp("faults"))


def test_the_guarantees_hold_through_every_kind_of_fault(result):
    assert result.violations == [], result.summary()
    assert (result.kills, result.counts["restarts"]) == (SHORT.kills, SHORT.restarts)
    for kind in ("failovers", "freezes", "silences"):
        assert result.counts[kind] == getattr(SHORT, kind)
    assert max(life.number for life in result.evidence.watched.lives) > SHORT.freezes, "too few ids were reused"
    assert result.evidence.touches, "no sender reached a reused id"
    assert f"{max(result.evidence.stalls.values()):.1f} s at the longest" in result.summary()
    assert result.repeats > 0, "no fault came in the middle of an effect"
    assert {outcome for _, outcome, _ in result.evidence.acknowledged} == {"applied", "waiting", "duplicate"}
    assert result.evidence.instances[BUSY].replays, "no journal reached a checkpoint"


def swap(items, first, second):
    one, other = items.index(first), items.index(second)
    items[one], items[other] = second, first


def first_applied(evidence):
    return next(each for each in evidence.acknowledged if each[1] == "applied")


def lose_an_event(plan, evidence):
    evidence.instances[BUSY].steps.pop(0)


def double_an_event(plan, evidence):
    steps = evidence.instances[BUSY].steps
    steps.append(steps[0])


def swap_numbered_events(plan, evidence):
    swap(evidence.instances[BUSY].steps, *(each.steps[0] for each in plan.accounts[BUSY] if each.sequence_id in (1, 2)))


def swap_events_of_a_sender(plan, evidence):
    events = [each for each in plan.accounts[BUSY] if not each.sequence_id and each.tag % SHORT.senders == 0]
    swap(evidence.instances[BUSY].steps, events[0].steps[0], events[1].steps[0])


def keep_an_event_that_was_rolled_back(plan, evidence):
    evidence.instances[BUSY].steps.append("ADD/undone")


def acknowledge_twice(plan, evidence):
    evidence.acknowledged.append(first_applied(evidence))


def lose_an_acknowledged_commit(plan, evidence):
    tag, _, version = first_applied(evidence)
    journal = evidence.instances[plan.events[tag].account].journal
    journal[:] = [entry for entry in journal if entry[0] != version]


def lose_an_effect(plan, evidence):
    evidence.effects = [each for each in evidence.effects if each != evidence.effects[0]]


def repeat_an_effect_under_another_key(plan, evidence):
    evidence.effects.append((*evidence.effects[0][:2], "another"))


def share_a_key(plan, evidence):
    first, last = evidence.effects[0], evidence.effects[-1]
    evidence.effects = [(*each[:2], first[2]) if each == last else each for each in evidence.effects]


def swap_effects(plan, evidence):
    first, second, *_ = dict.fromkeys(each for each in evidence.effects if each[0] == BUSY)
    swap(evidence.effects, first, second)


def lose_a_child(plan, evidence):
    evidence.instances = {id: it for id, it in evidence.instances.items() if it.parent != BUSY}


def double_an_own_row(plan, evidence):
    evidence.own_rows.append(evidence.own_rows[0])


def leave_an_instance_open(plan, evidence):
    evidence.instances[BUSY].unfinished = "active"


def spoil_a_replay(plan, evidence):
    evidence.instances[BUSY].replays[99].pop()


def two_lives(evidence):
    """A life that took an event from a sender, and another life of its id."""
    id, number, _ = evidence.touches[0]
    lives = {life.number: life for life in evidence.watched.lives if life.id == id}
    return lives.pop(number), lives.popitem()[1]


def overwrite_a_life_with_another(plan, evidence):
    one, other = two_lives(evidence)
    other.context = one.context


def deliver_a_message_to_another_life(plan, evidence):
    one, other = two_lives(evidence)
    other.context["steps"].append(f"REPORT/{one.number}")


def lose_a_firing(plan, evidence):
    life, _ = two_lives(evidence)
    life.context["steps"].remove(f"ALARM/{life.number}")


def move_a_touch_to_another_life(plan, evidence):
    one, other = two_lives(evidence)
    other.context["touches"], one.context["touches"] = one.context["touches"], []


def repeat_a_touch_in_another_life(plan, evidence):
    one, other = two_lives(evidence)
    other.context["touches"] += one.context["touches"]


def pause_the_run(evidence, beating=()):
    """Add a stretch after the end, in which only these hearts beat. All beat once it is over."""
    began = evidence.watched.end
    evidence.watched.end += LONGEST_STALL + 1
    evidence.beats += [(heart, began + second) for heart in beating for second in range(LONGEST_STALL + 1)]
    evidence.beats += [(heart, evidence.watched.end) for heart in HEARTS]
    return began, evidence.watched.end


def stall_one_heart(plan, evidence):
    pause_the_run(evidence, set(HEARTS) - {SCHEDULED})


def stop_a_heart_for_good(plan, evidence):
    pause_the_run(evidence, HEARTS)
    evidence.beats = [each for each in evidence.beats if each[0] != "heart-1"]


@pytest.mark.parametrize(
    ("plant", "expected"),
    [
        (lose_an_event, "lost: a0's step"),
        (double_an_event, "doubled: a0's step"),
        (swap_numbered_events, "reordered: the numbered events in a0"),
        (swap_events_of_a_sender, "reordered: the events of sender 0 in a0"),
        (keep_an_event_that_was_rolled_back, "unexpected: a0's step ADD/undone"),
        (acknowledge_twice, "doubled: event"),
        (lose_an_acknowledged_commit, "lost: event"),
        (lose_an_effect, "'s effect"),
        (repeat_an_effect_under_another_key, "ran under 2 keys"),
        (share_a_key, "shared: 2 effects"),
        (swap_effects, "reordered: the effects of a0"),
        (lose_a_child, "lost: the child of a0"),
        (double_an_own_row, "doubled: the application's row"),
        (leave_an_instance_open, "stuck: a0"),
        (spoil_a_replay, "journal: a0 does not replay"),
        (overwrite_a_life_with_another, "mixed up: life"),
        (deliver_a_message_to_another_life, "unexpected: in life"),
        (lose_a_firing, "step ALARM"),
        (move_a_touch_to_another_life, "lost: in life"),
        (repeat_a_touch_in_another_life, "doubled: touch"),
        (stall_one_heart, "stalled: heart-scheduled"),
        (stop_a_heart_for_good, "stalled: heart-1"),
    ],
)
def test_the_checker_notices_what_is_planted_in_a_real_record(result, plant, expected):
    evidence = deepcopy(result.evidence)
    plant(result.plan, evidence)
    assert any(expected in each for each in set(violations(result.plan, evidence)) - set(result.violations))


def test_an_outage_of_the_database_is_no_stall(result):
    evidence = deepcopy(result.evidence)
    evidence.watched.outages.append(pause_the_run(evidence))
    assert evidence.stalls == pytest.approx(result.evidence.stalls, abs=0.001)


@pytest.mark.parametrize(("found", "status"), [([], 0), (["lost: event 7"], 1)])
def test_the_exit_status_says_whether_anything_was_violated(result, found, status, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(run.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(run, "run", lambda sizes, folder: replace(result, violations=found))
    assert run.main([]) == status
    assert ("lost: event 7" in capsys.readouterr().out, any(tmp_path.iterdir())) == (bool(found), bool(found))
