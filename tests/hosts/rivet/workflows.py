"""What is asked of `create_durable` in a workflow function, on the real actor and on its double alike."""

import pytest

import perdure
from perdure import durable
from perdure.hosts import rivet
from tests.hosts.rivet.cases import QUICKLY, chart
from tests.waiting import until


def runtime_for(context):
    """An application's mapping of timers and invoked functions, as in the manual."""

    def runtime(meta, effect):
        async def start_actor(effect):
            try:
                result = effect.done(await context.step(meta.id, effect.execute))
            except perdure.Failure as error:
                result = effect.failed(error)
            await context.schedule(meta.id, result)

        return {
            "schedule_timer": lambda effect: context.schedule(meta.id, effect.event, effect.delay),
            "cancel_timer": lambda effect: None,
            "start_actor": start_actor,
            "stop_actor": lambda effect: None,
        }

    return runtime


def running(machine, runtime=runtime_for, **options):
    async def workflow(context, input):
        return await rivet.create_durable(machine, context=context, runtime=runtime(context), **options).run(input)

    return {machine.id: workflow}


class WorkflowCases:
    def test_run_takes_the_inbox_and_its_replays_repeat_no_step_or_guard(self):
        calls, world = [], {"open": True}

        def note(effect):
            calls.append((effect.id, effect.attempt, effect.instance_id))
            if len(calls) == 1:
                raise ConnectionError

        add = {"guard": "open", "actions": "note", "context": {"n": {"@expr": "context.n + event.n"}}}
        states = {
            "idle": {"on": {"ADD": add, "GO": "work"}, "after": {"1h": "end"}},
            "work": {"invoke": {"src": "double", "input": {"@expr": "context.n"}, "onDone": "rest"}},
            "rest": {"entry": {"type": "@xstate.assign", "context": {"n": {"@expr": "event.output"}}}},
        }
        states["rest"]["after"] = {"50": "total"}
        states["total"] = {"type": "final", "output": {"@expr": "context.n"}}
        functions = {"guards": {"open": lambda: world["open"]}, "actors": {"double": lambda input: input * 2}}
        machine = perdure.load(chart(**states), actions={"note": note}, **functions)
        with self.host([machine], workflows=running(machine, retry=QUICKLY)) as host:
            host.start("subject", "a", {"n": 1})
            for n in (10, 10, 100):
                host.send("a", {"type": "ADD", "n": n}, f"e{n}")
            until(lambda: len(calls) == 3)
            world["open"] = False
            host.send("a", {"type": "ADD", "n": 1000})
            host.send("a", "GO")
            assert host.result("a") == 222
            with pytest.raises(perdure.UsageError, match="has ended"):
                host.send("a", "GO")
        assert calls == [("1:0", 1, "a"), ("1:0", 2, "a"), ("2:0", 1, "a")]

    def test_the_explicit_loop_passes_each_whole_effect_to_the_runtime(self):
        hello = {"type": "@perdure.send", "to": {"instance": "b"}, "event": "HELLO"}
        idle = {"entry": ["note", hello], "invoke": {"src": "kid", "input": 5}, "after": {"1h": "end"}}
        kid, kinds = perdure.load(chart("kid", idle={})), {}
        machine = perdure.load(
            chart(idle={**idle, "on": {"GO": "end"}}), actions={"note": lambda: None}, actors={"kid": kid}
        )

        def runtime(meta, effect):
            kinds[meta.id] = effect
            return {effect.kind: lambda effect: None}

        async def workflow(context, input):
            loop = durable.create_durable(machine, **rivet.create_durable_adapter(context=context, runtime=runtime))
            snapshot, effects = loop.initial_transition(input)
            await loop.execute_effects(effects)
            while snapshot.status == "active":
                snapshot, effects = loop.transition(snapshot, await loop.wait_for_event())
                await loop.execute_effects(effects)
            return snapshot.output

        with self.host([machine], workflows={"subject": workflow}) as host:
            host.start("subject", "a")
            host.send("a", "GO")
            assert host.result("a") == {"type": "GO"}
        by_kind = {effect.kind: effect for effect in kinds.values()}
        assert set(by_kind) == {"action", "send_event", "schedule_timer", "start_actor", "cancel_timer", "stop_actor"}
        assert (by_kind["send_event"].target, by_kind["start_actor"].input) == ("b", 5)
        assert by_kind["schedule_timer"].delay == 3_600_000

    def test_an_unmapped_operation_a_failed_action_and_a_stop_end_the_instance(self):
        def fail():
            raise perdure.Failure("no funds", "Declined", {"code": 51})

        idle = {"on": {"WAIT": "timed", "FAIL": {"actions": "fail"}}}
        machine = perdure.load(chart(idle=idle, timed={"after": {"1h": "end"}}), actions={"fail": fail})
        with self.host([machine], workflows=running(machine, lambda context: None)) as host:
            for id in ("WAIT", "FAIL", "xstate.stop"):
                host.start("subject", id)
                host.send(id, id)
            with pytest.raises(perdure.Failure, match="needs schedule_timer") as unmapped:
                host.result("WAIT")
            with pytest.raises(perdure.Failure, match="no funds") as failed:
                host.result("FAIL")
            with pytest.raises(durable.DurableExecutionCancelledError):
                host.result("xstate.stop")
            with pytest.raises(durable.UnsupportedOperationError, match="saves no snapshot"):
                host.snapshot("FAIL")
        assert (unmapped.value.type, failed.value.data) == ("UnsupportedOperationError", {"code": 51})

    def test_an_event_whose_guard_keeps_raising_is_a_dead_letter(self):
        idle = {"on": {"BAD": {"guard": "broken", "target": "end"}, "GO": "end"}}
        machine = perdure.load(chart(idle=idle), guards={"broken": lambda: 1 / 0})
        with self.host([machine], workflows=running(machine, retry=QUICKLY)) as host:
            host.start("subject", "a")
            host.send("a", "BAD")
            host.send("a", "GO")
            assert host.result("a") == {"type": "GO"}
            assert [letter["event"] for letter in host.dead_letters("a")] == [{"type": "BAD"}]
