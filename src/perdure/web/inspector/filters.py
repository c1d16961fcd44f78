"""The filter of the list of instances, and its form in a query string."""

import re
from dataclasses import dataclass, fields
from typing import Any, Self, cast

from starlette.datastructures import QueryParams

from perdure.core.snapshot import Status
from perdure.engine.arguments import Filters
from perdure.engine.texts import where_of, without_stray_spaces
from perdure.errors import DataError


@dataclass(frozen=True, slots=True)
class ListFilter:
    """The filters of `Engine.list` as they were typed, so that a form can show even one that is malformed."""

    search: str = ""
    chart: str = ""
    version: str = ""
    state: str = ""
    status: str = ""
    older_than: str = ""
    parent: str = ""
    id_prefix: str = ""
    incident: bool = False
    paused: bool = False
    # Terms such as `cents__gte=90`.
    where: tuple[str, ...] = ()

    @classmethod
    def of_query(cls, query: QueryParams) -> Self:
        """Other parameters are passed over. The form gives a new term as its `field`, `operator` and `value`."""
        given: dict[str, Any] = {each.name: query.get(each.name, "") for each in fields(cls) if each.type is str}
        given |= {each.name: query.get(each.name) in ("true", "1", "on") for each in fields(cls) if each.type is bool}
        terms = {term.partition("=")[0]: term for term in query.getlist("where") if term}
        if (field := query.get("field")) and (value := query.get("value", "").strip()):
            name = f"{field}__{operator}" if (operator := query.get("operator")) else field
            terms[name] = f"{name}={value}"
        given["search"] = without_stray_spaces(given["search"])
        given["older_than"] = given["older_than"].strip()
        return cls(**given, where=tuple(terms.values()))

    @property
    def query(self) -> dict[str, str | tuple[str, ...]]:
        """The parameters that are set, for `url`. It is empty if the filter finds every instance."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: "true" if value is True else value for name, value in values.items() if value}

    def arguments(self) -> Filters:
        """For the engine's calls. Raises `DataError` for a malformed term, or an age without a unit."""
        if re.fullmatch(r"[\d.]+", age := self.older_than.strip()):
            raise DataError(f"the age {age} needs a unit; write {age}m, {age}h or {age} days")
        return Filters(
            search=self.search or None,
            chart=self.chart or None,
            version=self.version or None,
            state=self.state or None,
            status=cast(Status, self.status) or None,
            older_than=age or None,
            parent=self.parent or None,
            id_prefix=self.id_prefix or None,
            incident=self.incident,
            paused=self.paused,
            where=where_of(self.where) or None,
        )
