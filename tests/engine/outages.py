"""What the tests of outages share."""

import threading
from concurrent.futures import Future

import perdure
from tests.waiting import until

# In seconds. It is far more than anything here should take, and less than the default store_timeout and lease.
SOON = 15


def begin(call, *arguments, **options):
    """Make a call on a thread that cannot keep the tests from ending if it hangs."""
    outcome = Future()

    def run():
        try:
            outcome.set_result(call(*arguments, **options))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def soon(call, *arguments, **options):
    return begin(call, *arguments, **options).result(SOON)


def failing(calls):
    """The names of the calls, made all at once, that soon raise a `StoreError`."""
    outcomes = {name: begin(call) for name, call in calls.items()}
    return {name for name, outcome in outcomes.items() if isinstance(outcome.exception(SOON), perdure.StoreError)}


def add(tag):
    return {"type": "ADD", "tag": tag}


def listening(engine):
    until(lambda: engine._runtime.store.notifies)
    return engine
