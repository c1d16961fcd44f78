"""Code that an editor has exported as text in `{{…}}`. perdure never runs it, but a function can be bound to it."""

import hashlib
from typing import Any, TypeGuard

from perdure.chart.data import MAX_NAME_LENGTH

_SHOWN = 60


def is_code(value: Any) -> TypeGuard[str]:
    return isinstance(value, str) and value.startswith("{{") and value.endswith("}}")


def code_name(code: str) -> str:
    """The code is its own name. If it is too long for one, a digest stands for all but its start."""
    if len(code) <= MAX_NAME_LENGTH and "\0" not in code:
        return code
    start = " ".join(code.replace("\0", " ").split())[:_SHOWN]
    return f"{start}…{hashlib.sha256(code.encode()).hexdigest()[:12]}}}}}"
