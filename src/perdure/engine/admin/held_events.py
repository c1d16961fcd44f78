"""A worker's look at new keys and held events: it delivers what a race left held, and ends what has waited too long."""

from collections.abc import Callable, Mapping

from perdure.chart.data import loads
from perdure.engine.admin import dead_letters
from perdure.engine.arguments import MAX_NUMBER
from perdure.engine.commit.requests import Request, Visit
from perdure.engine.instance.faults import StoredLetter, letter_id, own_fault, stored_message
from perdure.engine.runtime import Runtime
from perdure.engine.store import keys
from perdure.engine.store.rows import Held
from perdure.engine.worker.slots import Slots

# Submits requests, and waits for them unless their instances are held up.
Commit = Callable[[list[Request]], None]


def check(runtime: Runtime, slots: Slots, commit: Commit, now: int) -> bool:
    """Go once through all that is due. The result says whether nothing had to be left for later."""
    is_complete, after = True, (-MAX_NUMBER, "")
    while not slots.is_stopping and (found := runtime.read(keys.keys_to_check, now, after)):
        digests = runtime.read(keys.having_held, [digest for _, digest, _ in found])
        left = _deliver(commit, {digest: instance for _, digest, instance in found if digest in digests})
        checked = [(digest, instance) for _, digest, instance in found if digest not in left]
        is_complete &= runtime.read(keys.note_keys_checked, checked) == len(found)
        after = found[-1][:2]
    after = (-MAX_NUMBER, "")
    while not slots.is_stopping and (events := runtime.read(keys.held_to_check, now, after)):
        is_complete &= _check_events(runtime, commit, events, now)
        after = (events[-1].check_at, events[-1].id)
    return is_complete


def _deliver(commit: Commit, owners: Mapping[str, str]) -> set[str]:
    """Any commit for an instance gives it its held events. Returns the keys whose instances could not be reached."""
    requests = {digest: Visit(instance) for digest, instance in owners.items()}
    commit(list(requests.values()))
    return {digest for digest, request in requests.items() if request.error or not request.is_done}


def _check_events(runtime: Runtime, commit: Commit, events: list[Held], now: int) -> bool:
    owners = runtime.read(keys.owners, {digest for each in events for digest in (each.digest, each.id)})
    # A repeat of these has reached an instance while they were being stored.
    if received := [each.id for each in events if each.id in owners]:
        runtime.read(keys.drop, received, MAX_NUMBER)
        events = [each for each in events if each.id not in owners]
    owned = {each for each in events if each.digest in owners and owners[each.digest].since < each.until}
    left = _deliver(commit, {each.digest: owners[each.digest].instance for each in owned})
    waiting = [each.id for each in events if each not in owned and each.until > now]
    late = {letter_id(now): each for each in events if each not in owned and each.until <= now}
    letters = {id: _letter_of(each) for id, each in late.items()}
    done = runtime.read(keys.note_held_checked, waiting) if waiting else 0
    replacements = [(late[id], id, letter.text()) for id, letter in letters.items()]
    for id in runtime.read(keys.expire, replacements, now) if late else ():
        dead_letters.report(runtime, id, letters[id].fault.error["message"])
        done += 1
    return not left and done == len(waiting) + len(late)


def _letter_of(held: Held) -> StoredLetter:
    message = loads(held.body)
    reason = f"no instance took the key {stored_message(message).instance_id} while the event was held"
    return StoredLetter(message, own_fault("InstanceNotFoundError", reason))
