"""Durable statecharts.

PYTEST_DONT_REWRITE: perdure ships a plugin, so pytest would otherwise warn whenever it was imported before pytest.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from perdure.chart.retry import Retry
from perdure.core.effect_info import EffectInfo
from perdure.core.effects import Action, CancelTimer, Effect, Emit, ScheduleTimer, Send, StartActor, StopActor
from perdure.core.loading import load
from perdure.core.machine import Machine
from perdure.core.migration import Migration
from perdure.core.refusals import Verdict
from perdure.core.snapshot import Snapshot, Status
from perdure.engine.limits import Limit
from perdure.engine.records import (
    AuditEntry,
    DeadLetter,
    Incident,
    Instance,
    JournalEntry,
    Key,
    LimitStatus,
    Message,
    Move,
    Outcome,
    PendingEffect,
    Receipt,
    Report,
    Schedule,
    StreamItem,
    Timer,
    Traffic,
    WorkerStatus,
)
from perdure.errors import (
    ChartError,
    ConflictError,
    DataError,
    Failure,
    InstanceCancelledError,
    InstanceNotFoundError,
    KeyTakenError,
    LoopError,
    MigrationError,
    MissingExtraError,
    PerdureError,
    Problem,
    Refusal,
    ResultTimeoutError,
    SnapshotError,
    StoreError,
    TransitionError,
    UsageError,
)
from perdure.typed.actions import Transition
from perdure.typed.chart import Chart
from perdure.typed.invokes import Invoke
from perdure.typed.states import State

if TYPE_CHECKING:
    from perdure.engine.async_engine import AsyncEngine
    from perdure.engine.engine import Engine
    from perdure.engine.virtual import VirtualEngine
else:

    def __getattr__(name: str) -> Any:
        """The engines bring threads and asyncio, which a short command or another host's sandbox can do without."""
        module = {"AsyncEngine": "async_engine", "Engine": "engine", "VirtualEngine": "virtual"}.get(name)
        if module is None:
            raise AttributeError(f"module 'perdure' has no attribute {name!r}")
        return getattr(import_module(f"perdure.engine.{module}"), name)


__all__ = [
    "Action",
    "AsyncEngine",
    "AuditEntry",
    "CancelTimer",
    "Chart",
    "ChartError",
    "ConflictError",
    "DataError",
    "DeadLetter",
    "Effect",
    "EffectInfo",
    "Emit",
    "Engine",
    "Failure",
    "Incident",
    "Instance",
    "InstanceCancelledError",
    "InstanceNotFoundError",
    "Invoke",
    "JournalEntry",
    "Key",
    "KeyTakenError",
    "Limit",
    "LimitStatus",
    "LoopError",
    "Machine",
    "Message",
    "Migration",
    "MigrationError",
    "MissingExtraError",
    "Move",
    "Outcome",
    "PendingEffect",
    "PerdureError",
    "Problem",
    "Receipt",
    "Refusal",
    "Report",
    "ResultTimeoutError",
    "Retry",
    "Schedule",
    "ScheduleTimer",
    "Send",
    "Snapshot",
    "SnapshotError",
    "StartActor",
    "State",
    "Status",
    "StopActor",
    "StoreError",
    "StreamItem",
    "Timer",
    "Traffic",
    "Transition",
    "TransitionError",
    "UsageError",
    "Verdict",
    "VirtualEngine",
    "WorkerStatus",
    "load",
]
