"""The process that checks each round as it settles, and only then lets retention have it. No fault is aimed at it."""

import pickle
import time
from collections import Counter, defaultdict, deque
from contextlib import closing, suppress
from dataclasses import dataclass, field

from perdure.errors import DeadLetterNotFoundError
from tests.faults import check_accounts, check_orders
from tests.faults.accounts import digest_after
from tests.faults.evidence import Evidence, gather, unfinished
from tests.faults.lives import Keeper, Life
from tests.faults.operations import Script
from tests.faults.plan import WINDOW, Round, round_of
from tests.faults.sender import patiently
from tests.faults.stores import connect

# Seconds after its last acknowledgement at which a round is checked although it has not settled.
PATIENCE = 90
# A worker that was frozen may repeat an effect of a round that has been checked since.
_REMEMBERED_ROUNDS = 5 * WINDOW


@dataclass
class Findings:
    """`sample` is the evidence of the first round, or of the one that failed. `digests` are what the ledgers owe."""

    violations: list[str] = field(default_factory=list)
    counts: Counter = field(default_factory=Counter)
    lives: list[Life] = field(default_factory=list)
    digests: dict[tuple[str, str], int] = field(default_factory=dict)
    turns: dict[str, Counter] = field(default_factory=lambda: defaultdict(Counter))
    sample: Evidence | None = None
    end: float = 0

    @staticmethod
    def of(logs):
        return pickle.loads((logs.folder / "findings").read_bytes())


class Checker:
    def __init__(self, engine_at, url, logs, sizes):
        self.engine_at, self.url, self.logs, self.sizes = engine_at, url, logs, sizes
        self.engine = self.stage = self.complete_since = None
        self.callers = {caller: logs.acknowledgements(caller) for caller in (*range(sizes.senders), "operator")}
        self.findings, self.keeper = Findings(), Keeper(sizes.senders, unfinished)
        self.open_rounds, self.calls_ended, self.checked, self.seen_until = {}, Counter(), 0, 0
        self.past_effects, self.past_attempts = {}, deque(maxlen=2 * WINDOW)

    def run(self):
        is_over, tended = False, 0
        while not self.findings.violations and (not is_over or self.keeper.is_living):
            _, stage, state = self.logs.gate.last()
            is_over = state == "over"
            if state == "abandoned":
                break
            self.take_keys(int(stage))
            if time.monotonic() >= tended + (1.5 if state == "calm" else 0.25):
                patiently(self.keeper.tend, self.engine, is_over)
                tended = time.monotonic()
            self.read_logs()
            has_checked = patiently(self.check_next)
            self.logs.checked.note(self.checked, min(self.seen_until, self.keeper.since) - 1, self.keeper.number, stage)
            time.sleep(0 if has_checked else 0.1)
        self.findings.lives, self.findings.end = self.keeper.lives, time.monotonic()
        (self.logs.folder / "findings").write_bytes(pickle.dumps(self.findings))

    def take_keys(self, stage):
        if stage != self.stage:
            if self.engine:
                self.engine.close()
            self.engine, self.stage = self.engine_at(stage), stage

    def evidence(self, number):
        if number not in self.open_rounds:
            self.open_rounds[number] = Evidence(Round(self.sizes, number), Script(self.sizes, number))
        return self.open_rounds[number]

    def read_logs(self):
        for caller, log in self.callers.items():
            for round, number, calls, *outcomes in log.read():
                self.acknowledge(self.evidence(int(round)), caller, int(number), outcomes)
                self.calls_ended[int(round)] += int(number) + 1 == int(calls)
        for id, name, key in self.logs.effects.read():
            if (number := round_of(id)) >= self.checked:
                self.evidence(number).effects.append((id, name, key))
            elif hash((id, name, key)) in self.past_effects.get(number, ()):
                self.findings.counts["repeats"] += 1
            else:
                self.findings.violations.append(f"unexpected: {name} of {id} ran under {key} after its round's end")
        for id, what, value in self.logs.sightings.read():
            if (number := round_of(id)) >= self.checked:
                self.evidence(number).sightings.append((id, what, value))

    def acknowledge(self, evidence, caller, number, outcomes):
        if caller == "operator":
            evidence.outcomes[evidence.script.calls[number].__name__] = dict(each.split("=") for each in outcomes)
            return
        for event, receipt in zip(evidence.round.calls[caller][number].events, outcomes, strict=True):
            outcome, version = receipt.split(":")
            evidence.acknowledged.append((event.tag, outcome, int(version)))

    def check_next(self):
        """Says whether the next round could be checked."""
        if self.calls_ended[self.checked] < len(self.callers):
            return False
        self.complete_since = self.complete_since or time.monotonic()
        is_overdue, prefix = time.monotonic() > self.complete_since + PATIENCE, f"{self.checked}-"
        # A child is made before its parent finishes, so once none is active the list is whole.
        if not is_overdue and self.engine.count(id_prefix=prefix, status="active"):
            return False
        instances = self.engine.list(id_prefix=prefix, limit=1000)
        letters = [each for each in self.engine.dead_letters() if self.round_of_letter(each) <= self.checked]
        own_letters = [each.event_id for each in letters if self.round_of_letter(each) == self.checked]
        if not is_overdue and (any(map(unfinished, instances)) or not own_letters):
            return False
        self.read_logs()
        evidence = self.evidence(self.checked)
        gather(evidence, self.engine, instances)
        evidence.letters, evidence.own_rows = own_letters, self.own_rows("SELECT tag", evidence.round.tags)
        evidence.earlier_attempts = [each for attempts in self.past_attempts for each in attempts]
        if found := check_accounts.violations(evidence) + check_orders.violations(evidence):
            self.findings.violations, self.findings.sample = self.findings.violations + found, evidence
            return False
        self.tally(evidence)
        self.close_round(evidence, min(it.created_at for it in instances))
        self.own_rows("DELETE", evidence.round.tags)
        for letter in letters:
            with suppress(DeadLetterNotFoundError):  # A commit whose reply was lost has removed it.
                self.engine.skip_dead_letter(letter.id)
        return True

    def round_of_letter(self, letter):
        """A repeated call may hold its event again. Any other letter is charged to the round that is being checked."""
        return round_of(letter.key.value) if letter.key else self.checked

    def own_rows(self, verb, tags):
        with closing(connect(self.url)) as connection:
            cursor = connection.execute(f"{verb} FROM payments WHERE tag >= {tags.start} AND tag < {tags.stop}")
            rows = [tag for (tag,) in cursor] if cursor.description else None
            connection.commit()
            return rows

    def tally(self, evidence):
        findings, outcomes = self.findings, [it for call in evidence.outcomes.values() for it in call.values()]
        findings.sample = findings.sample or evidence
        findings.counts.update(outcome for _, outcome, _ in evidence.acknowledged)
        findings.counts.update(
            {
                "rounds": 1,
                "events": len(evidence.round.events),
                "typed events": len(outcomes),
                "stale": outcomes.count("stale"),
                "instances": len(evidence.accounts) + len(evidence.typed),
                "effects": len(set(evidence.effects)),
                "repeats": len(evidence.effects) - len(set(evidence.effects)),
            }
        )
        for kind, place in check_orders.turns(evidence).items():
            findings.turns[kind][place] += 1
        for event in evidence.round.events:
            if event.type == "POST":
                key = event.instance, str(event.sender)
                findings.digests[key] = digest_after(findings.digests.get(key, 0), event.tag)

    def close_round(self, evidence, began):
        """Each caller takes the rounds in order, so nothing of a later one is older than this one's first instance."""
        self.past_attempts.append(evidence.attempts)
        self.past_effects[self.checked] = set(map(hash, evidence.effects))
        self.past_effects.pop(self.checked - _REMEMBERED_ROUNDS, None)
        del self.open_rounds[self.checked], self.calls_ended[self.checked]
        self.checked, self.seen_until, self.complete_since = self.checked + 1, began, None
