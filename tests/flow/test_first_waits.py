"""SQLite's table of each flow's first wait follows the waits, whatever happens to those."""

import random

import perdure
from perdure.engine.store import sqlite_sql

FIRSTS = """SELECT flow, due, instance FROM {p}waits it WHERE NOT EXISTS (
    SELECT 1 FROM {p}waits WHERE flow = it.flow AND (due, instance) < (it.due, it.instance)) ORDER BY flow"""


def test_it_has_the_first_wait_of_every_flow(tmp_path):
    dice, sizes = random.Random(0), set()
    with perdure.Engine(f"sqlite:///{tmp_path}/perdure.db", []) as engine, engine._runtime.session() as session:
        session.lock(())
        for _ in range(2000):
            instance, flow, chance = dice.choice("abcde"), dice.choice("xyz"), dice.random()
            if chance < 0.5:
                session.run(sqlite_sql.ADD["waits"], (instance, flow, "lane", dice.randrange(4)))
            elif chance < 0.9:
                session.run(sqlite_sql.REMOVE["waits"], (instance, flow))
            else:
                session.remove_parts([instance])
            stored = session.query("SELECT * FROM {p}first_waits ORDER BY flow")
            assert stored == session.query(FIRSTS)
            sizes.add(len(stored))
    assert sizes >= {1, 2, 3}
