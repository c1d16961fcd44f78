"""A process of a fault run: `python -m tests.faults.application ROLE NUMBER STAGE URL FOLDER SIZES`.

The released version runs this too, so what needs the current one is imported only by the roles that use it.
"""

import json
import os
import sys
import threading
import traceback
from functools import partial
from pathlib import Path

import perdure
from tests.faults import accounts, hearts, lives, release
from tests.faults.logs import Logs
from tests.faults.plan import Sizes
from tests.faults.sender import Sender, make_calls, patiently

LEASE_SECONDS = 2
RELEASED, UPGRADED, ENCRYPTING, REKEYED, REENCRYPTED = range(5)
_OLD_KEY, _NEW_KEY = b"o" * 32, b"n" * 32
KEYS = {
    UPGRADED: [None, _OLD_KEY],
    ENCRYPTING: [_OLD_KEY, _NEW_KEY],
    REKEYED: [_NEW_KEY, _OLD_KEY],
    REENCRYPTED: [_NEW_KEY],
}


def keys_of(stage):
    return {} if stage == RELEASED else {"encryption_keys": KEYS[stage]}


def engine_on(url, logs, stage, has_orders=True):
    send_later = lambda *what, **when: engine.send_later(*what, **when)  # noqa: E731
    machines = [accounts.account(), accounts.ledger(), lives.chart(), *hearts.charts(send_later)]
    # One sender may fall far behind another, and its numbers with it.
    options = {"lease": f"{LEASE_SECONDS}s", "gap_timeout": "1 day", "limits": hearts.LIMITS, **keys_of(stage)}
    if has_orders and stage != RELEASED:
        from tests.faults import orders

        machines += orders.charts()
        options |= {"limits": hearts.LIMITS | orders.LIMITS, "reorder_window": "200ms"}
    engine = perdure.Engine(url, machines, deps=logs, **options)
    return engine


def or_exit(call, *arguments):
    """A thread that fails takes its process with it, so that the run notices."""
    try:
        call(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def beside(call, *arguments):
    threading.Thread(target=or_exit, args=[call, *arguments], daemon=True).start()


def end_with_parent():
    os.read(0, 1)
    os._exit(1)


def worker(number, stage, url, logs, sizes):
    engine = engine_on(url, logs, stage)
    if stage == RELEASED:
        hearts.start(engine)
    engine.work()


def sender(number, stage, url, logs, sizes):
    beside(lives.keep_touching, perdure.Engine(url, [lives.chart()], **keys_of(stage)), logs, number)
    engine = engine_on(url, logs, stage, has_orders=False)
    make_calls(number, Sender(engine, url, sizes, number).calls_of, sizes.rounds, logs)
    end_with_parent()


def operator(number, stage, url, logs, sizes):
    from tests.faults import operations

    engine = engine_on(url, logs, stage)
    beside(operations.end_incidents, engine)
    beside(operations.keep_small, url, KEYS[stage], logs)
    if stage == REKEYED:
        beside(operations.reencrypt, engine, stage, logs)
    make_calls("operator", partial(operations.calls_of, engine, logs, sizes), sizes.rounds, logs)
    end_with_parent()


def checker(number, stage, url, logs, sizes):
    from tests.faults.checker import Checker

    Checker(partial(engine_on, url, logs), url, logs, sizes).run()


def upgrader(number, stage, url, logs, sizes):
    """The last one is left to finish."""
    if number < sizes.upgrade_kills:
        release.die_upgrading(url, (number + 1) / sizes.upgrade_kills)
    patiently(perdure.Engine(url).count)


def straggler(number, stage, url, logs, sizes):
    release.straggle(url, logs)


def main(role, number, stage, url, folder, sizes):
    beside(end_with_parent)
    run = {each.__name__: each for each in (worker, sender, operator, checker, upgrader, straggler)}[role]
    run(int(number), int(stage), url, Logs(Path(folder)), Sizes(**json.loads(sizes)))


if __name__ == "__main__":
    main(*sys.argv[1:])
