"""From saved data back to a snapshot."""

from itertools import pairwise
from typing import Any, get_args

from perdure.chart.data import MAX_SNAPSHOT_SIZE, Meter, brief, is_slight, is_slight_scalar, kind_name
from perdure.chart.model import Chart, Recipient
from perdure.core.configuration import is_complete
from perdure.core.operations import TIMER
from perdure.core.program import Program
from perdure.core.snapshot import FORMAT, LEDGER_DEFAULTS, Ledger, Snapshot, Status
from perdure.errors import DataError, SnapshotError

_NONE = type(None)
_KINDS: dict[str, Any] = {
    "context": dict,
    "error": dict | _NONE,
    "released": int | _NONE,
    "serial": int,
    "watcher": dict | _NONE,
}
_MEMBERS: dict[str, dict[str, Any]] = {
    "timers": {"token": int, "due": int | _NONE},
    "deadlines": {"at": int | _NONE, "now": int | _NONE, "event": dict},
    "actors": {"token": int, "src": str},
    "fans": {"actor": dict, "retry": dict | _NONE, "collect": bool, "waiting": list, "outputs": list, "left": int},
}


def thaw(program: Program, frame: dict[str, Any], context: dict[str, Any]) -> Snapshot:
    """Restore a snapshot that perdure stored itself, with no checks. It takes over `frame` and `context`."""
    configuration = program.configurations.of_value(frame.pop("value"))
    ledger = Ledger(**frame)
    ledger.seal()
    return Snapshot(configuration, context, ledger)


def restore(program: Program, saved: Any) -> Snapshot:
    if not isinstance(saved, dict):
        raise SnapshotError(f"a saved snapshot is a mapping, not {kind_name(saved)}; pass what to_json() returned")
    if saved.get("format") != FORMAT:
        raise SnapshotError(f"the snapshot has format {saved.get('format')!r:.40}, and this perdure reads {FORMAT}")
    if saved.get("chart") != program.chart.id:
        raise SnapshotError(f"the snapshot is of chart {saved.get('chart')!r:.100}, not of {program.chart.id!r}")
    try:
        data = {key: _copied(value, key) for key, value in saved.items() if key not in ("format", "chart", "version")}
    except DataError as error:
        raise SnapshotError(str(error)) from None
    _check_shape(data)
    context = data.pop("context")
    snapshot = thaw(program, data, context)
    _check_status(snapshot)
    _check_timers(snapshot)
    _check_actors(program, snapshot.ledger)
    _check_history(program.chart, snapshot.ledger)
    return snapshot


def _copied(value: Any, name: str, depth: int = 4) -> Any:
    """A user's value may be nested to the limit, and here lies a few levels deeper still."""
    if is_slight_scalar(value):
        return value
    if is_slight(value):
        return value.copy()
    if depth and isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _copied(member, f"{name}.{key}", depth - 1) for key, member in value.items()}
    if depth and isinstance(value, list):
        return [_copied(member, f"{name}[{index}]", depth - 1) for index, member in enumerate(value)]
    return Meter(MAX_SNAPSHOT_SIZE * 4).check(value, name)


def _expect(holds: Any, what: str) -> None:
    if not holds:
        raise SnapshotError(f"the snapshot is damaged: {what}")


def _check_shape(data: dict[str, Any]) -> None:
    _expect("value" in data and "context" in data, "it lacks 'value' or 'context'")
    _expect(data.get("status", "active") in get_args(Status), "its status is unknown")
    for key, value in data.items():
        _expect(key in LEDGER_DEFAULTS or key in ("value", "context"), f"the key {key!r:.60} is unknown")
        default = LEDGER_DEFAULTS.get(key)
        kind = _KINDS.get(key, object if default is None else type(default))
        _expect(isinstance(value, kind), f"{key!r} cannot be {kind_name(value)}")
    for key, shape in _MEMBERS.items():
        for name, member in data.get(key, {}).items():
            is_whole = isinstance(member, dict) and all(isinstance(member.get(f, ...), shape[f]) for f in shape)
            _expect(is_whole, f"{key}[{name!r}] is incomplete")
    if (watcher := data.get("watcher")) is not None:
        _expect(isinstance(watcher.get("actor"), str) and "token" in watcher, "'watcher' is incomplete")
    deferred = data.get("deferred", [])
    holders = (*data.get("timers", {}).values(), *data.get("deadlines", {}).values())
    for event in (*deferred, *(holder["event"] for holder in holders if "event" in holder)):
        _expect(isinstance(event, dict) and isinstance(event.get("type"), str), "an event in it has no type")
    _expect(data.get("released") in (None, *range(len(deferred))), "'released' points at no event")


def _check_status(snapshot: Snapshot) -> None:
    configuration, ledger = snapshot.configuration, snapshot.ledger
    is_done, states = ledger.status == "done", configuration.chart.states
    # An instance can fail in any state, even a final one whose entry action has failed.
    fits = ledger.status == "error" or is_complete(states, states[0], configuration.active) == is_done
    _expect(fits, f"it cannot be {ledger.status} in {snapshot.state!r}")
    _expect(is_done or all(leaf.kind != "choice" for leaf in configuration.leaves), "it rests in a choice")
    tokens = [member["token"] for member in (*ledger.timers.values(), *ledger.actors.values())]
    _expect(len(set(tokens)) == len(tokens) and max(tokens, default=0) <= ledger.serial, "a token would be used twice")


def _check_timers(snapshot: Snapshot) -> None:
    ledger = snapshot.ledger
    armed = {after.key for state in snapshot.configuration.states for after in state.after}
    for key in (*ledger.deadlines, *(key for key in ledger.timers if not key.startswith(TIMER))):
        _expect(key in armed, f"no active state has {key!r}")
    for key, timer in ledger.timers.items():
        if key.startswith(TIMER) or timer.keys() - _MEMBERS["timers"]:
            is_addressed = timer.get("to") in get_args(Recipient) and isinstance(timer.get("target", ...), str | _NONE)
            _expect(is_addressed and "event" in timer, f"timers[{key!r}] is incomplete")


def _check_actors(program: Program, ledger: Ledger) -> None:
    running: dict[str, set[int]] = {id: set() for id in ledger.fans}
    for id, actor in ledger.actors.items():
        _expect(isinstance(actor.get("forwarded", []), list), f"actors[{id!r}] is incomplete")
        if "fan" in actor:
            _expect(isinstance(actor["fan"], str) and actor["fan"] in running, f"{id!r} belongs to no invoke")
            _expect(isinstance(actor.get("index"), int), f"actors[{id!r}] is incomplete")
            running[actor["fan"]].add(actor["index"])
    for id, fan in ledger.fans.items():
        started = range(len(fan["outputs"]) - len(fan["waiting"]))
        adds_up = fan["left"] == len(running[id]) + len(fan["waiting"]) and all(i in started for i in running[id])
        _expect(running[id] and adds_up, f"the items of {id!r} do not add up")
    for actor in (*ledger.actors.values(), *(fan["actor"] for fan in ledger.fans.values())):
        src = actor.get("src")
        _expect(isinstance(src, str) and src in program.compiled.actors, f"the chart has no actor {brief(src)}")


def _check_history(chart: Chart, ledger: Ledger) -> None:
    by_id = {state.id: state for state in chart.states} if ledger.history else {}
    for id, record in ledger.history.items():
        _expect(id in by_id and by_id[id].kind == "history", f"the chart has no history state {id!r}")
        parent = chart.states[by_id[id].parent or 0]
        for each in record if isinstance(record, list) else [None]:
            state = by_id.get(each) if isinstance(each, str) else None
            is_inside = state and state.kind != "history" and parent.contains(state.index)
            _expect(is_inside, f"{id!r} remembers {brief(each)}, which is not in {parent.id!r}")
        for first, second in pairwise(sorted(by_id[each].index for each in record)):
            shared = chart.states[first]
            while shared.parent is not None and not shared.contains(second):
                shared = chart.states[shared.parent]
            _expect(shared.kind == "parallel", f"{id!r} remembers states that cannot be active together")
