"""Limits in the settings, the command, HTTP, the inspector and the metrics."""

import json
import re

import pytest
from click.testing import CliRunner
from fastapi.testclient import TestClient
from prometheus_client import REGISTRY

import perdure
from perdure import Limit
from perdure.cli import main
from perdure.engine.settings import Settings
from perdure.service.config import read_config
from perdure.web import create_app
from tests.flow.charts import Calls, start_many, task
from tests.waiting import until, working

LIMIT = {"concurrency": None, "rate": "1/day", "per": None}


@pytest.fixture
def held(tmp_path, quiet):
    """The URL of a database in which a rate holds two instances, and the id of one. Its worker has stopped."""
    url, calls = f"sqlite:///{tmp_path}/perdure.db", Calls()
    with perdure.Engine(url, [task(calls)], limits={"work": Limit(**LIMIT)}, telemetry=True) as engine, working(engine):
        ids = start_many(engine, "task", "a", 3)
        until(lambda: engine.list(status="done"))
        until(lambda: REGISTRY.get_sample_value("perdure_limit_waiting", {"function": "work"}) == 2)
        return url, next(id for id in ids if engine.get(id).status == "active")


def test_the_command_says_what_waits_and_for_what(held):
    url, id = held

    def printed(*words):
        return CliRunner().invoke(main, ["--db", url, *words], catch_exceptions=False).stdout

    assert "work: waiting, waits for the limit of 1/day" in printed("show", id)
    assert printed("limits").split() == ["FUNCTION", "LIMITS", "RUNNING", "WAITING", "work", "1/day", "0", "2"]
    assert json.loads(printed("limits", "--json"))[0]["limits"] == [LIMIT]


def test_the_api_and_the_inspector_say_so_too(held):
    url, id = held
    with perdure.Engine(url) as engine, TestClient(create_app(engine), base_url="http://localhost") as client:
        [effect] = client.get(f"/instances/{id}").json()["effects"]
        assert (effect["waits_for"], effect["limits"]) == ("limit", [LIMIT])
        status = {"function": "work", "limits": [LIMIT], "running": 0, "waiting": 2, "is_capped": False}
        assert client.get("/limits").json() == {"items": [status], "next": None}
        assert "Waits for the limit of 1/day" in client.get(f"/ui/instances/{id}").text


def test_the_settings_take_limits_and_routing():
    limits = {"a": 4, "b": {"rate": "5/s"}, "c": [50, {"concurrency": "1", "per": "context.account"}]}
    environment = {"PERDURE_LIMITS": json.dumps(limits), "PERDURE_ONLY_FUNCTIONS": "a, b"}
    found = read_config("", {"exclude_functions": "b"}, environment).over(Settings())
    assert found.limits == {"a": 4, "b": Limit(rate="5/s"), "c": [50, Limit(1, per="context.account")]}
    assert (found.only_functions, found.exclude_functions) == ({"a", "b"}, {"b"})


@pytest.mark.parametrize(
    ("limit", "fault"), [({"rat": "5/s"}, "did you mean 'rate'?"), ({"rate": "5"}, "is not a rate"), ([0], "from 1")]
)
def test_an_unfit_limit_in_the_settings_is_named(limit, fault):
    with pytest.raises(perdure.UsageError, match=f"PERDURE_LIMITS: 'pay': .*{re.escape(fault)}"):
        read_config("", environment={"PERDURE_LIMITS": json.dumps({"pay": limit})})
