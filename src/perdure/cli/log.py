"""Log records for a person or a collector to read."""

import json
import logging
import math
from typing import Any

from perdure.chart.data import MAX_DEPTH
from perdure.chart.durations import iso
from perdure.cli.text import data, safe, without_passwords

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
# At the lower levels these print whole requests, credentials included.
_VERBOSE_LOGGERS = ("aio_pika", "aiormq", "boto3", "botocore", "urllib3")


def _hidden(text: str, token: str | None) -> str:
    return without_passwords(text.replace(token, "***") if token else text)


class _Readable(logging.Formatter):
    """One line for a record, and below it, indented, what the engine attached about a failure."""

    def __init__(self, with_time: bool, token: str | None = None) -> None:
        super().__init__()
        self.token = token
        self.with_time = with_time

    def format(self, record: logging.LogRecord) -> str:
        extra, message = vars(record), record.getMessage()
        if "instance_id" in extra and repr(extra["instance_id"]) not in message:
            message += f" (instance {extra['instance_id']!r})"
        head = f"{self.formatTime(record)} {record.levelname:<7}" if self.with_time else f"{record.levelname.title()}:"
        details = [f"{key}: {data(extra[key])}" for key in ("state", "context", "recent_transitions") if key in extra]
        trace = self.formatException(record.exc_info) if record.exc_info else extra.get("traceback")
        below = [*details, *str(trace or "").splitlines()] if record.levelno >= logging.ERROR else []
        return "\n    ".join(safe(_hidden(each, self.token)) for each in [f"{head} {message}", *below])


class _Json(logging.Formatter):
    """One object on one line, in ASCII, with whatever was attached to the record."""

    def __init__(self, token: str | None) -> None:
        super().__init__()
        self.token = token

    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": iso(record.created * 1000), "level": record.levelname.lower(), "logger": record.name}
        entry["message"] = record.getMessage()
        entry |= {key: each for key, each in vars(record).items() if key not in _STANDARD and key not in entry}
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(self.cleaned(entry, MAX_DEPTH + 5))

    def cleaned(self, value: Any, depth: int) -> Any:
        if isinstance(value, dict) and depth:
            return {_hidden(str(key), self.token): self.cleaned(each, depth - 1) for key, each in value.items()}
        if isinstance(value, list | tuple) and depth:
            return [self.cleaned(each, depth - 1) for each in value]
        if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
            return value
        return _hidden(str(value), self.token)


def log_to_stderr() -> None:
    """This does nothing if the application has set up logging itself, so call it once that is loaded."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Readable(with_time=False))
    # A warning that carries an error is left out, since the command prints that error as its result.
    handler.addFilter(lambda record: not (record.levelno == logging.WARNING and hasattr(record, "error")))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])


def log_service(level: str, format: str, token: str | None) -> None:
    """Set up logging for `serve` and `worker`, unless the application has done so itself."""
    if logging.root.handlers:
        return
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(token) if format == "json" else _Readable(with_time=True, token=token))
    logging.basicConfig(level=level.upper(), handlers=[handler])
    logging.captureWarnings(True)
    for name in _VERBOSE_LOGGERS:
        logging.getLogger(name).setLevel(max(logging.WARNING, logging.root.level))
