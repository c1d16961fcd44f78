"""A project's own tests, which `manage.py test` runs."""

import io
import json
import uuid
from contextlib import ExitStack, redirect_stderr, suppress
from unittest import mock

from django.conf import settings
from django.core.management import call_command
from django.core.management.base import SystemCheckError
from django.db import IntegrityError, connection, transaction
from django.db.models import CharField, Value
from django.db.models.functions import Concat
from django.test import SimpleTestCase, TestCase, TransactionTestCase

import perdure
from perdure.django import engine, in_state
from perdure.django.testing import run_until_idle, virtual_clock
from tests.django_app.desk.flows import KINDS, door, hooks
from tests.django_app.desk.models import Note

OPEN_DOORS = Note.objects.filter(in_state(door, "open"))


def texts(notes=None):
    return sorted(each.text for each in (Note.objects if notes is None else notes).all())


class Cases:
    def setUp(self):
        self.assertEqual((engine.list(), engine.schedules()), ([], []), "an earlier test has left something")
        self.clock = self.enterContext(virtual_clock("2030-01-01"))
        self.addCleanup(hooks.clear)

    def test_steps_progress_forks_and_erasure_use_the_tests_database(self):
        engine.start("stepped", "s")
        run_until_idle()
        self.assertEqual((texts(), engine.fork("s").status), (["x step of attempt 1"], "done"))
        self.assertEqual([each.data for each in engine.stream("s", kinds=["progress"])], [1, 2])
        self.assertEqual(engine.erase("s"), 1)

    def test_an_update_may_open_a_transaction(self):
        hooks["update"] = lambda it: Note.objects.get_or_create(text=f"at {it.notes}")
        engine.send("h", "COUNT", start="hooked")
        self.assertEqual([each.outcome for each in engine.send_many([("h", "COUNT")] * 2)], ["applied"] * 2)
        self.assertEqual((engine.get("h").context["notes"], texts()), (2, ["at -1", "at 0", "at 1"]))

    def test_an_updates_failed_statement_leaves_the_transaction_usable(self):
        Note.objects.create(text="taken")
        hooks["update"] = hooks["finish"] = lambda it: [Note.objects.create(text=each) for each in ("new", "taken")]
        engine.start("hooked", "h")
        with self.assertLogs("perdure"):
            with transaction.atomic():
                self.assertRaisesRegex(perdure.TransitionError, "IntegrityError", engine.send, "h", "COUNT")
                self.assertRaisesRegex(perdure.TransitionError, "IntegrityError", engine.can, "h", "COUNT")
                self.assertEqual(texts(), ["taken"])
                engine.send("h", "WORK")
            run_until_idle()
        self.assertEqual(engine.get("h").incident.kind, "transition")

    def test_an_update_may_catch_its_statements_error(self):
        Note.objects.create(text="taken")
        hooks["update"] = lambda it: self.assertRaises(IntegrityError, Note.objects.create, text="taken")
        self.assertEqual(engine.send("h", "COUNT", start="hooked").outcome, "applied")
        self.assertEqual(engine.get("h").context["notes"], 0)

    def test_the_on_commit_callback_of_a_workers_update_runs(self):
        hooks["finish"] = lambda it: transaction.on_commit(lambda: Note.objects.create(text="called"))
        engine.send("h", "WORK", start="hooked")
        run_until_idle()
        self.assertEqual(texts(), ["called"])

    def test_a_clock_may_end_before_an_override_that_began_after_it(self):
        with ExitStack() as overrides:
            with virtual_clock("2040-01-01"):
                overrides.enter_context(self.settings(SOMETHING=1))
                self.assertGreater(engine.start(door).entered_at, self.clock.now())
            self.assertEqual(engine.start(door).entered_at, self.clock.now())
        with self.settings(PERDURE=settings.PERDURE):
            self.assertEqual(engine.start(door).entered_at, self.clock.now())

    def test_an_earlier_version_is_read_and_run_with_no_other_connection(self):
        states = {"shut": {"after": {"1m": "gone"}}, "gone": {"type": "final"}}
        earlier = perdure.load({"id": "door", "initial": "shut", "states": states})
        with self.settings(PERDURE=settings.PERDURE | {"CHARTS": [earlier]}):
            engine.start("door", "d")
        self.clock.advance("1m")
        with mock.patch("psycopg.Connection.connect", side_effect=AssertionError), mock.patch("os.mkdir", None):
            run_until_idle()
            self.assertEqual(engine.get("d").state, "gone")

    def test_a_misspelt_chart_is_warned_of(self):
        with self.assertLogs("perdure", "WARNING") as logs:
            self.assertEqual((texts(Note.objects.filter(in_state("dor"))), engine.list(chart="dor")), ([], []))
        self.assertEqual(["no chart 'dor'; did you mean 'door'" in each for each in logs.output], [True, True])
        with self.assertNoLogs("perdure"):
            engine.list(chart="door")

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

    def test_the_commands_are_blocked_too(self):
        with self.assertRaises(SystemExit), redirect_stderr(io.StringIO()) as printed:
            call_command("perdure", "cancel", "real")
        self.assertIn("not allowed", printed.getvalue())

    def test_a_bad_setting_fails_the_system_check(self):
        for given, message in [
            ({"CHART": []}, "unknown key 'CHART'; did you mean 'CHARTS'"),
            ({"CHARTS": ["nowhere.door"]}, "'nowhere.door', which cannot be imported"),
            ({"CHARTS": ["json.loads"]}, "is no chart"),
            ({"OPTIONS": {"url": "sqlite://"}}, "unknown key 'url'"),
            ({"DATABASE": "other"}, "DATABASES does not have"),
        ]:
            with self.settings(PERDURE=given), self.assertRaisesRegex(SystemCheckError, message):
                call_command("check")
