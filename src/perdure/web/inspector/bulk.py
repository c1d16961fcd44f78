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
from perdure.engine.records import DeadLetter, Instance
from perdure.errors import DeadLetterNotFoundError, PerdureError
from perdure.web.inspector.confirmations import Confirmation
from perdure.web.inspector.filters import ListFilter
from perdure.web.inspector.formatting import clipped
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
    def is_meant(self, item: Item, counted_at: int) -> bool:
        """What has come to match since the count was shown is left alone."""

    @abstractmethod
    def change(self, items: list[Item], who: Attribution) -> dict[str, list[str]]:
        """Returns the problems, by id."""

    def pages(self, after: str | None, counted_at: int) -> Iterator[tuple[list[Item], str | None]]:
        """Each has the cursor from which to go on, but for the last."""
        while True:
            found, after = self.page(after)
            is_last = len(found) < PAGE
            yield [each for each in found if self.is_meant(each, counted_at)], None if is_last else after
            if is_last:
                return

    def count(self, now: int) -> tuple[Tally, list[Item]]:
        """How many there are, and some of them."""
        pages = list(islice(self.pages(None, now), _PAGES_COUNTED))
        items = [item for found, _ in pages for item in found]
        return Tally(len(items), pages[-1][1] is not None), items[:_EXAMPLES]

    def is_done(self) -> bool:
        """The form is sent many times, and each instance or letter knows whether it has had its turn."""
        return False

    def values(self) -> dict[str, Any]:
        tally, examples = self.count(now := self.backend.now())
        return {"noun": self.noun, "verb": self.verb, "tally": tally, "examples": examples, "counted_at": now}

    def perform(self, who: Attribution) -> Response:
        total, failed = self.number("total"), self.number("failed") if "failed" in self.form else 0
        problems, ends_at, after = (
            self.form.get("problems", "").splitlines(),
            time.monotonic() + SECONDS_A_REQUEST,
            None,
        )
        for items, after in self.pages(self.form.get("after") or None, self.number("counted_at")):  # noqa: B007
            found = self.change(items, who)
            failed += len(found)
            problems += (" ".join(clipped(f"{id}: {reasons[0]}", 600).split()) for id, reasons in found.items())
            if time.monotonic() >= ends_at:
                break
        done = self.backend.count_done(self.call, self.key)
        progress: dict[str, Any] = {
            "total": total,
            "done": done,
            "failed": failed,
            "problems": problems[:_PROBLEMS_SHOWN],
        }
        return self.show("progress", noun=self.noun, verb=self.verb, after=after, **progress)


class _Instances(_Bulk[Instance]):
    noun = "instance"

    def __init__(self, request: Request, engine: Engine, form: dict[str, str], action: BulkAction) -> None:
        super().__init__(request, engine, form)
        self.call = self.verb = self.action = action
        self.chosen, self.cause = ListFilter.of_query(request.query_params), form.get("cause")
        if action == "cancel" and not self.chosen.query:
            raise Refusal(422, "choose a filter first, since this would cancel every instance")
        self.filters: Filters = self.chosen.arguments()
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

    def is_meant(self, item: Instance, counted_at: int) -> bool:
        since = max(item.entered_at, item.incident.at if item.incident and self.filters.get("incident") else 0)
        is_needless = self.action == "pause" and item.paused
        return since <= counted_at and not is_needless and self.cause in (None, incidents_cause(item))

    def count(self, now: int) -> tuple[Tally, list[Instance]]:
        if self.cause:
            return super().count(now)
        count = self.engine.count(**self.filters)
        if self.action == "pause":
            count -= self.engine.count(**self.filters | {"paused": True})
        return Tally(count), next(self.pages(None, now))[0][:_EXAMPLES]

    def values(self) -> dict[str, Any]:
        return super().values() | {"terms": {} if self.cause else self.chosen.query}

    def change(self, items: list[Instance], who: Attribution) -> dict[str, list[str]]:
        return self.backend.act_on(items, self.action, self.filters, who).problems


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

    def is_meant(self, item: DeadLetter, counted_at: int) -> bool:
        return item.at <= counted_at and letters_cause(item) == self.cause

    def change(self, items: list[DeadLetter], who: Attribution) -> dict[str, list[str]]:
        problems = {}
        for letter in items:
            try:
                getattr(self.engine, self.call)(letter.id, **who)
            except DeadLetterNotFoundError:
                continue
            except DatabaseError:
                raise
            except PerdureError as error:
                problems[letter.id] = [str(error)]
        return problems


@router.api_route("/ui/bulk/instances/{action}", methods=["GET", "POST"])
def act_on_instances(request: Request, engine: Served, action: BulkAction, form: Form) -> Response:
    return _Instances(request, engine, form, action).respond()


@router.api_route("/ui/bulk/dead-letters/{verb}", methods=["GET", "POST"])
def act_on_letters(
    request: Request, engine: Served, verb: Literal["retry", "discard"], cause: str, form: Form
) -> Response:
    return _Letters(request, engine, form, verb, cause).respond()
