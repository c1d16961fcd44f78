"""Starting and cancelling the activities that attempt actions, invoked functions and deliveries.

Each attempt is an activity of its own: Temporal's retry policy has no linear back-off or jitter, and would count a
lost worker as a failure. This code is replayed, like `execution`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from perdure.chart.rank import Rank, rank_of
from perdure.chart.retry import Retry, delay_after, overridden
from perdure.core.effects import StopActor
from perdure.durable import rules
from perdure.durable.attempts import AttemptOutcome
from perdure.errors import DataError
from perdure.hosts.common import decode_outcome
from perdure.hosts.temporal.port import Port
from perdure.hosts.temporal.state import MAX_PAYLOAD, Data, Job, State
from perdure.hosts.temporal.wire import encode_job, payload

# Temporal allows 2,000 pending activities. Each has its request in the history, whose size is limited too.
MAX_RUNNING = 200
MAX_RUNNING_SIZE = 1_000_000

UNTIL_DEPLOYED = Retry(base_delay="1s", max_delay="10m")


@dataclass(slots=True)
class Activity:
    cancel: Callable[[], object]
    size: int
    is_cancelled: bool = False


class Jobs:
    """The activities of one run. `ended` hears how each attempt ended."""

    def __init__(self, state: State, port: Port, ended: Callable[[Job, AttemptOutcome], None]) -> None:
        self.state, self.port, self.ended = state, port, ended
        self.running: dict[str, Activity] = {}
        self.size = 0

    def launch(self) -> int | None:
        """Start the attempts that are due and have room, and say when the next one is due."""
        now, dues, current = self.port.now(), [], self.state.current
        for job in [*([current] if current else []), *self.state.agenda.actors.values()]:
            if job is not current and (len(self.running) >= MAX_RUNNING or self.size >= MAX_RUNNING_SIZE):
                break
            if job.stage == "waiting" and job.due > now:
                dues.append(job.due)
            elif job.stage == "waiting":
                if not self.port.has_room(self.state.largest_payload):
                    return now
                self._attempt(job)
        return min(dues, default=None)

    def rank(self) -> Rank:
        state, warn = self.state, partial(self.port.warn, "The chart's tenant or priority is passed over: %r")
        return rank_of(state.machine.chart, state.snapshot.context, Rank(), warn) if state.snapshot else Rank()

    def cancel(self, id: str) -> None:
        activity = self.running[id]
        if not activity.is_cancelled:
            activity.is_cancelled = True
            activity.cancel()

    def _attempt(self, job: Job) -> None:
        state, saved = self.state, encode_job(job)
        request = {**saved, "key": f"{state.execution}:{job.id}", "instance": state.id}
        if not job.delivery:
            timeout = overridden(state.policy.retry, getattr(job.effect, "retry", None)).timeout
            request.update(hash=state.machine.hash, timeout=timeout)
            if state.sends_definition:
                request["definition"] = state.definition
            if state.largest_payload != MAX_PAYLOAD:
                request["largest"] = state.largest_payload
        rules.attempt_began(job)
        try:
            text = payload(request, f"effect {job.id}, with its context and event,", state.largest_payload)
        except DataError as error:
            self.ended(job, AttemptOutcome.unfit(error))
            return
        attempted = partial(self._attempted, job, saved.get("due", 0))
        cancel = self.port.perform(saved, text, state.lease, self.rank(), attempted)
        self.running[job.id] = Activity(cancel, len(text))
        self.size += len(text)

    def _attempted(self, job: Job, was_due: int, answer: Data) -> None:
        self.size -= self.running.pop(job.id).size
        outcome = decode_outcome(answer)
        # A delivery's output says whether its receiver was still running, which matters only to a stop.
        if isinstance(job.effect, StopActor) and outcome.kind == "succeeded" and not outcome.output:
            outcome = AttemptOutcome("no_receiver")
        elif "unknown" in answer:
            self.state.sends_definition = True
        elif "unserved" in answer:
            self.port.warn("Effect %s waits for a worker that can run it: %r", job.id, answer["unserved"])
            # It counts as tried, so that stopping it does not wait for a deploy.
            job.waits, job.was_tried = job.waits + 1, True
            outcome = AttemptOutcome("unstarted", pause=delay_after(UNTIL_DEPLOYED, job.waits))
        self.ended(job, outcome)
        job.due = job.due or was_due  # It is past, but the next request has to have it; see `encode_job`.
