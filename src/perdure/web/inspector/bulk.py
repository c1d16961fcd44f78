"""Acting on many instances or dead letters: the count first, and progress after.

Each request does a second's work, and answers with a form for the rest, which the script sends by itself. So the server
keeps nothing between them, and leaving the page stops the work. What is done is counted in the audit log, so a request
that is repeated miscounts nothing.
"""

import time
from abc import abstractmethod
from collections.abc import Iterator
from itertools import islice
from typing import Any, Generic, Literal, TypeVar

from fastapi import Request, Response

from perdure.engine.arguments import Attribution, Filters
from perdure.engine.backend import BulkAction, DatabaseError, Tally
from perdure.engine.engine import Engine
from perdure.engine.records import DeadLetter, Instance, Report
from perdure.errors import DeadLetterNotFoundError, PerdureError
from perdure.web.inspector.confirmations import Confirmation
from perdure.web.inspector.dead_letters import has_ended
from perdure.web.inspector.filters import ListFilter
from perdure.web.inspector.formatting import clipped, counted
from perdure.web.inspector.incidents import incidents_cause, letters_cause
from perdure.web.inspector.pages import Form, page_router, url
from perdure.web.responses import Refusal
from perdure.web.routing import Served

Item = TypeVar("Item", Instance, DeadLetter)

router = page_router()

PAGE = 100
SECONDS_A_REQUEST = 1.0
_PAGES_COUNTED, _EXAMPLES, _PROBLEMS_SHOWN = 50, 5, 20


class _Bulk(Confirmation, Generic[Item]):
    template = "bulk"
    noun: str
    verb: str

    @abstractmethod
    def page(self, after: str | None) -> tuple[list[Item], str | None]:
        """The next candidates, and the cursor of the last."""

    @abstractmethod
    def matches(self, item: Item) -> bool:
        """Whether a candidate is of the group, and has need of the action."""

    @abstractmethod
    def change(self, items: list[Item], who: Attribution, counted_at: int) -> Report:
        """What has changed or come to match since the count is left alone, and is not in the report."""

    def pages(self, after: str | None) -> Iterator[tuple[list[Item], str | None]]:
        """Each has the cursor from which to go on, but for the last."""
        while True:
            found, after = self.page(after)
            is_last = len(found) < PAGE
            yield [each for each in found if self.matches(each)], None if is_last else after
            if is_last:
                return

    def count(self) -> tuple[Tally, list[Item]]:
        """How many there are, and some of them."""
        pages = list(islice(self.pages(None), _PAGES_COUNTED))
        items = [item for found, _ in pages for item in found]
        return Tally(len(items), pages[-1][1] is not None), items[:_EXAMPLES]

    def is_done(self) -> bool:
        """A form that has its count is sent many times, and each instance or letter knows if it has had its turn."""
        return ("counted_at" not in self.form or "review" in self.form) and super().is_done()

    def done_so_far(self) -> str:
        return counted(self.backend.count_done(self.call, self.key), self.noun)

    def values(self) -> dict[str, Any]:
        now = self.backend.now()
        tally, examples = self.count()
        return {"noun": self.noun, "verb": self.verb, "tally": tally, "examples": examples, "counted_at": now}

    def perform(self, who: Attribution) -> Response:
        total, counted_at = self.number("total"), self.number("counted_at")
        after, problems = self.form.get("after") or None, self.form.get("problems", "").splitlines()
        # What an earlier sending of the same form has done is not to the credit of this one.
        before = self.backend.count_done(self.call, self.key)
        earlier, own = self.number("earlier") if after else before, 0
        failed, passed_over = (self.number("failed"), self.number("passed_over")) if after else (0, 0)
        pages, ends_at = self.pages(after), time.monotonic() + SECONDS_A_REQUEST
        for items, after in pages:  # noqa: B007
            report = self.change(items, who, counted_at)
            own, failed = own + report.passed, failed + len(report.problems)
            passed_over += len(items) - report.passed - len(report.problems)
            problems += (" ".join(clipped(f"{id}: {why[0]}", 600).split()) for id, why in report.problems.items())
            if time.monotonic() >= ends_at:
                break
        done = self.backend.count_done(self.call, self.key)
        progress: dict[str, Any] = {
            "total": total,
            "done": done - earlier,
            "earlier": earlier,
            "failed": failed,
            # What the other click of a double click has done meanwhile was not left alone.
            "passed_over": max(passed_over - (done - before - own), 0),
            "problems": problems[:_PROBLEMS_SHOWN],
        }
        return self.show("progress", noun=self.noun, verb=self.verb, after=after, **progress)


class _Instances(_Bulk[Instance]):
    noun = "instance"

    def __init__(self, request: Request, engine: Engine, form: dict[str, str], action: BulkAction) -> None:
        super().__init__(request, engine, form)
        self.call = self.verb = self.action = action
        self.chosen, self.cause = ListFilter.of_query(request.query_params), form.get("cause")
        self.filters: Filters = self.chosen.arguments()
        if action == "cancel" and not any(self.filters.values()):
            raise Refusal(422, "choose a filter first, since this would cancel every instance")
        if action == "retry":
            self.filters["incident"] = True
        elif action == "resume":
            self.filters["paused"] = True
        elif self.filters.get("status") in (None, "active"):
            self.filters["status"] = "active"
        else:
            raise Refusal(422, f"this filter finds only instances that have ended, so there is nothing to {action}")

    def home(self, done: str | None = None) -> str:
        return url(self.request, "incidents") if self.cause else url(self.request, "instances", **self.chosen.query)

    def page(self, after: str | None) -> tuple[list[Instance], str | None]:
        found = self.backend.outlines(after, PAGE, **self.filters)
        return found, found[-1].cursor if found else None

    def matches(self, item: Instance) -> bool:
        return not (self.action == "pause" and item.paused) and self.cause in (None, incidents_cause(item))

    def count(self) -> tuple[Tally, list[Instance]]:
        if self.cause:
            return super().count()
        count = self.engine.count(**self.filters)
        if self.action == "pause":
            count -= self.engine.count(**self.filters | {"paused": True})
        return Tally(count), next(self.pages(None))[0][:_EXAMPLES]

    def values(self) -> dict[str, Any]:
        return super().values() | {"terms": {} if self.cause else self.chosen.query}

    def change(self, items: list[Instance], who: Attribution, counted_at: int) -> Report:
        return self.backend.act_on(items, self.action, self.filters, who, counted_at)


class _Letters(_Bulk[DeadLetter]):
    noun = "dead letter"

    def __init__(self, request: Request, engine: Engine, form: dict[str, str], verb: str, cause: str) -> None:
        super().__init__(request, engine, form)
        self.call, self.verb, self.cause = "retry_dead_letter" if verb == "retry" else "skip_dead_letter", verb, cause

    def home(self, done: str | None = None) -> str:
        return url(self.request, "dead-letters")

    def page(self, after: str | None) -> tuple[list[DeadLetter], str | None]:
        found = self.engine.dead_letters(after=after, limit=PAGE)
        return found, found[-1].id if found else None

    def matches(self, item: DeadLetter) -> bool:
        return letters_cause(item) == self.cause

    def change(self, items: list[DeadLetter], who: Attribution, counted_at: int) -> Report:
        report = Report()
        for letter in (each for each in items if each.at <= counted_at):
            try:
                if self.verb == "retry" and has_ended(self.engine, letter.instance_id):
                    report.problems[letter.id] = ["its instance has ended, and would ignore the event"]
                else:
                    getattr(self.engine, self.call)(letter.id, **who)
                    report.passed += 1
            except DeadLetterNotFoundError:
                continue
            except DatabaseError:
                raise
            except PerdureError as error:
                report.problems[letter.id] = [str(error)]
        return report


@router.api_route("/ui/bulk/instances/{action}", methods=["GET", "POST"])
def act_on_instances(request: Request, engine: Served, action: BulkAction, form: Form) -> Response:
    return _Instances(request, engine, form, action).respond()


@router.api_route("/ui/bulk/dead-letters/{verb}", methods=["GET", "POST"])
def act_on_letters(
    request: Request, engine: Served, verb: Literal["retry", "discard"], cause: str, form: Form
) -> Response:
    return _Letters(request, engine, form, verb, cause).respond()
