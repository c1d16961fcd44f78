"""A project's own tests, which `manage.py test` runs."""

import io
import json
import uuid
from contextlib import suppress

from django.core.management import call_command
from django.db import connection, transaction
from django.db.models import CharField, Value
from django.db.models.functions import Concat
from django.test import SimpleTestCase, TestCase, TransactionTestCase

import perdure
from perdure.django import engine, in_state
from perdure.django.testing import run_until_idle, virtual_clock
from tests.django_app.desk.flows import KINDS, door
from tests.django_app.desk.models import Note

OPEN_DOORS = Note.objects.filter(in_state(door, "open"))


def texts(notes=None):
    return sorted(each.text for each in (Note.objects if notes is None else notes).all())


class Cases:
    def setUp(self):
        self.assertEqual((engine.list(), engine.schedules()), ([], []), "an earlier test has left something")
        self.clock = self.enterContext(virtual_clock("2030-01-01"))

    def test_calls_join_the_transaction(self):
        engine.start(door, "kept")
        with suppress(KeyError), transaction.atomic():
            engine.send("undone", "OPEN", start=door)
            engine.pause("kept")
            engine.send_later("kept", "OPEN", after="1m")
            self.assertEqual([each.state for each in engine.history("undone")], ["shut", "open.ajar"])
            raise KeyError
        self.assertEqual(([(it.id, it.paused) for it in engine.list()], engine.schedules()), ([("kept", False)], []))

    def test_an_error_of_the_engines_leaves_the_transaction_usable(self):
        with transaction.atomic():
            self.assertRaises(perdure.Refusal, engine.send, "d", "KNOCK", start=door, strict=True)
            self.assertRaises(perdure.InstanceNotFoundError, engine.get, "e")
            self.assertEqual(engine.send("e", "OPEN", start=door, connection=connection).outcome, "applied")

    def test_another_connection_is_refused(self):
        other = connection.copy()
        with self.assertRaisesRegex(perdure.UsageError, "leave connection= out"):
            engine.start(door, "d", connection=other.get_new_connection(other.get_connection_params()))

    def test_every_kind_of_function_sees_the_tests_data(self):
        Note.objects.create(text="go")
        engine.start("parent", "p")
        run_until_idle()
        self.assertEqual(texts(), ["go", *(f"x {kind}" for kind in KINDS)])
        [child] = engine.list(parent="p")
        self.assertEqual((child.context["notes"], engine.get("p").state), (1, "done"))
        self.assertEqual(engine.get("door of x").state, "open.ajar")

    def test_a_failed_function_is_retried_as_in_a_worker(self):
        engine.start("clumsy", "c")
        with self.assertLogs("perdure"):
            for _ in range(3):
                self.assertEqual(engine.get("c").state, "trying")
                run_until_idle()
                self.clock.advance("1h")
        self.assertEqual(engine.get("c").state, "done")
        self.assertLessEqual({"x attempt 1", "x attempt 3"}, set(texts()))

    def test_timers_and_schedules_follow_the_clock(self):
        engine.start(door, "d")
        engine.send_later("d", "OPEN", after="1m")
        engine.schedule("daily", "0 0 * * *", start=door)
        for duration, state in (("59s", "shut"), ("1s", "open.ajar"), ("1439m", "gone")):
            self.clock.advance(duration)
            run_until_idle()
            self.assertEqual(engine.get("d").state, state)
        self.assertEqual(len(engine.list(id_prefix="daily@")), 1)

    def test_keys_are_unique_and_held_events_are_delivered_or_expire(self):
        for name in "ab":
            self.assertEqual(engine.send(perdure.Key("keyed", "name", name), "END", hold="1h").outcome, "waiting")
        engine.start("keyed", "a", {"name": "a"})
        engine.start("keyed", "first")
        self.assertRaises(perdure.KeyTakenError, engine.start, "keyed", "second")
        self.clock.advance("2h")
        with self.assertLogs("perdure"):
            run_until_idle()
        self.assertEqual((engine.get("a").state, len(engine.dead_letters())), ("done", 1))

    def test_a_limit_on_concurrency_lets_all_through(self):
        Note.objects.create(text="go")
        given = {"CHARTS": ["tests.django_app.desk.flows.every", door]}
        with self.settings(PERDURE=given | {"OPTIONS": {"schema": "flows", "limits": {"actor": 1}}}):
            for name in "abc":
                engine.start("every", name, {"name": name})
            run_until_idle()
            self.assertEqual([engine.get(name).state for name in "abc"], ["done"] * 3)

    def test_a_queryset_is_filtered_by_state(self):
        shut, opened, _ = (Note.objects.create(text=text) for text in ("shut", "opened", "none"))
        self.assertEqual(texts(OPEN_DOORS), [])
        engine.start(door, str(shut.pk))
        engine.send(str(opened.pk), "OPEN", start=door)
        self.assertEqual(texts(OPEN_DOORS), ["opened"])
        self.assertEqual(texts(Note.objects.filter(in_state("door", status="active"))), ["opened", "shut"])
        self.assertEqual(texts(Note.objects.filter(~in_state(door) | in_state(door, "shut"))), ["none", "shut"])
        self.assertEqual(texts(Note.objects.filter(in_state("every", "open"))), [])
        self.assertEqual(Note.objects.filter(in_state(door, "shut")).update(text="still shut"), 1)
        with self.assertRaisesRegex(perdure.UsageError, "status"):
            texts(Note.objects.filter(in_state(door, status="over")))

    def test_an_instances_id_may_be_a_uuid_or_an_expression(self):
        note = Note.objects.create(text="a", uuid=uuid.uuid4())
        Note.objects.create(text="b")
        engine.start(door, str(note.uuid))
        engine.start(door, "note-b")
        self.assertEqual(texts(Note.objects.filter(in_state(door, id="uuid"))), ["a"])
        self.assertEqual(texts(Note.objects.exclude(in_state(door, id="uuid"))), ["b"])
        prefixed = Concat(Value("note-"), "text", output_field=CharField())
        self.assertEqual(texts(Note.objects.filter(in_state(door, id=prefixed))), ["b"])


class InTransaction(Cases, TestCase):
    pass


class WithFlushes(Cases, TransactionTestCase):
    def test_a_command_works_on_the_test_database(self):
        engine.start(door, "d")
        if connection.vendor == "sqlite":
            with self.assertRaises(SystemExit):  # the database is in memory
                call_command("perdure", "list")
        else:
            call_command("perdure", "show", "d", "--json", stdout=(printed := io.StringIO()))
            self.assertEqual(json.loads(printed.getvalue())["state"], "shut")


class WithoutDatabase(SimpleTestCase):
    def test_calls_that_need_connections_of_their_own_say_what_to_do(self):
        self.assertRaisesRegex(perdure.UsageError, "run_until_idle", engine.work, until_idle=True)
        self.assertRaisesRegex(perdure.UsageError, "manage.py perdure export", engine.export_to, io.StringIO())

    def test_the_engine_is_blocked_as_the_orm_is(self):
        self.assertRaisesRegex(AssertionError, "not allowed", engine.start, door)
