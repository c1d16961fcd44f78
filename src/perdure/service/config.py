"""Settings from a file, the environment and flags, in rising precedence."""

import difflib
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from perdure.chart.data import brief
from perdure.chart.problems import choices
from perdure.chart.source import read_file
from perdure.engine.backend import Settings
from perdure.engine.limits import Limits
from perdure.errors import ChartError, DataError, Problem, UsageError
from perdure.service import values
from perdure.service.values import Reader, mapping, one_of, several, text, whole

DEFAULT_FILE = "config.json"
PARTS = ("api", "worker", "consumer")
_PREFIX = "PERDURE_"
_BARE_VARIABLES = ("DATABASE_URL", "EVENT_QUEUE")


def _setting(read: Reader, default: Any = None) -> Any:
    return field(default=default, metadata={"read": read})


@dataclass(frozen=True, slots=True, repr=False)
class Config:
    """None stands for a setting that nobody gave. Durations are in milliseconds. It holds secrets, so has no repr."""

    database_url: str | None = _setting(text)
    schema: str | None = _setting(text)
    encryption_keys: tuple[bytes | None, ...] | None = _setting(values.encryption_keys)
    charts: tuple[str, ...] = _setting(several(text, ","), ())
    parts: tuple[str, ...] | None = _setting(several(one_of(*PARTS), ","))
    grace: int = _setting(values.duration, 30_000)
    log_level: str = _setting(one_of("debug", "info", "warning", "error"), "info")
    log_format: str | None = _setting(one_of("json", "text"))

    event_polling_interval: int | None = _setting(values.period)
    max_concurrent_jobs: int | None = _setting(whole(1))
    retry_policy: Mapping[str, Any] | None = _setting(values.retry_policy)
    limits: Mapping[str, Limits] | None = _setting(mapping(lambda _: values.limits))
    only_functions: tuple[str, ...] | None = _setting(several(text, ","))
    exclude_functions: tuple[str, ...] | None = _setting(several(text, ","))
    lease: int | None = _setting(values.period)
    gap_timeout: int | None = _setting(values.duration)
    reorder_window: int | None = _setting(values.duration)

    event_queue: tuple[str, ...] = _setting(several(text, None), ())
    message_fields: Mapping[str, str] | None = _setting(mapping(lambda _: text))
    start_chart: str | None = _setting(text)
    message_key: str | None = _setting(text)
    message_hold: int | None = _setting(values.duration)
    replay_from: str | None = _setting(values.offsets)
    publish_to: str | None = _setting(text)

    host: str = _setting(text, "127.0.0.1")
    port: int = _setting(whole(0, 65535), 8000)
    metrics_port: int | None = _setting(whole(0, 65535))
    token: str | None = _setting(values.token)
    read_only: bool = _setting(values.truth, False)

    def over(self, settings: Settings) -> Settings:
        """An engine's settings, with those that were given in their place."""
        given: dict[str, Any] = {
            "poll_interval": self.event_polling_interval,
            "max_concurrent_jobs": self.max_concurrent_jobs,
            "retry": replace(settings.retry, **(self.retry_policy or {})),
            "limits": {**settings.limits, **(self.limits or {})},
            "only_functions": None if self.only_functions is None else frozenset(self.only_functions),
            "exclude_functions": None if self.exclude_functions is None else frozenset(self.exclude_functions),
            "lease": self.lease,
            "gap_timeout": self.gap_timeout,
            "reorder_window": self.reorder_window,
        }
        return replace(settings, **{name: value for name, value in given.items() if value is not None})


READERS: dict[str, Reader] = {each.name: each.metadata["read"] for each in fields(Config)}

# A setting's name, its value, and where that was written.
_Entry = tuple[str, Any, str]


def _beside(settings: Path, chart: str) -> str:
    return chart if values.is_import_name(chart) else str(settings.parent / chart)


def _from_file(path: Path) -> Iterator[_Entry]:
    try:
        source = read_file(path)
        source.problems.raise_any()
    except ChartError as error:
        raise UsageError("; ".join(map(str, error.problems)).replace("a chart", "a settings file")) from None
    if not isinstance(source.document, dict):
        raise UsageError(f"{path}: the settings must be a JSON object")
    for name, value in source.document.items():
        place = str(Problem(name, file=str(path), line=source.problems.origin_of((name,)).line))
        if name == "charts" and isinstance(value, str | list):
            files = value.split(",") if isinstance(value, str) else value
            value = [_beside(path, each.strip()) if isinstance(each, str) else each for each in files]
        yield name, value, place


def _from_environment(environment: Mapping[str, str]) -> Iterator[_Entry]:
    prefixed = sorted(name for name in environment if name.startswith(_PREFIX) and name != f"{_PREFIX}CONFIG")
    for variable in (*_BARE_VARIABLES, *prefixed):
        name, value = variable.removeprefix(_PREFIX).lower(), environment.get(variable)
        # The prefix is shared with applications and with Kubernetes, so only a near miss counts as a misspelling.
        if value and difflib.get_close_matches(name, READERS, cutoff=0.8):
            yield name, value, variable


def read_config(
    file: str | None = None,
    flags: Mapping[str, Any] | None = None,
    environment: Mapping[str, str] = os.environ,
    only: Collection[str] | None = None,
) -> Config:
    """An empty `file` means none. With `only`, other keys are passed over, whatever they are."""
    file = environment.get(f"{_PREFIX}CONFIG") if file is None else file
    file = DEFAULT_FILE if file is None and os.path.lexists(DEFAULT_FILE) else file
    entries = [*(_from_file(Path(file)) if file else ()), *_from_environment(environment)]
    entries += [(name, value, name) for name, value in (flags or {}).items()]
    found, problems = {}, []
    for name, value, place in entries:
        # A misspelt name for the keys would leave data unencrypted, so no command passes over that.
        if only is not None and name not in only and not str(name).startswith("encryption"):
            continue
        try:
            if name not in READERS:
                fix = choices(name, READERS)
                if place.startswith(_PREFIX):
                    fix = choices(place, [_PREFIX + each.upper() for each in READERS])
                raise DataError(f"unknown setting {brief(name)}; {fix}")
            if value is not None:
                found[name] = READERS[name](value)
        except DataError as error:
            problems.append(f"{place}: {error}")
    if problems:
        raise UsageError("; and ".join(problems[:20]))
    return Config(**found)
