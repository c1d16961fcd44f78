"""The charts' models in the API's description."""

import re
from dataclasses import dataclass

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, ConfigDict

import perdure
from perdure.web import create_app, models
from tests import typed_order
from tests.web.serving import ORDER

INPUT = typed_order.ORDER.model_dump(mode="json")
PAY = {"type": "Pay", "amount": "12.10", "method": "card"}


@dataclass
class Line:
    number: int


class Start(BaseModel):
    lines: list[Line]
    then: "Start | None" = None


class Pay(BaseModel):
    model_config = ConfigDict(extra="forbid")
    cents: int


BILL = perdure.load(
    {
        "id": "bill/é",
        "schemas": {"input": "Start", "events": {"Pay": "Pay"}},
        "initial": "open",
        "states": {"open": {"on": {"Pay": "paid"}}, "paid": {}},
    },
    models={"Start": Start, "Pay": Pay},
)
PLAIN = perdure.load({"id": "plain", "initial": "open", "states": {"open": {}}})


@pytest.fixture
def client(tmp_path, serve):
    with perdure.Engine(f"sqlite:///{tmp_path}/a.db", [typed_order.order, BILL, PLAIN]) as engine:
        yield serve(create_app(engine))


def fits(value, schema, document=None):
    return Draft202012Validator({**schema, "components": (document or {}).get("components")}).is_valid(value)


def body(document, path):
    return document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]


def test_a_charts_route_has_the_schemas_of_its_input_and_events(client):
    schemas = models.ChartDocument.model_validate_json(client.get("/charts/order").text).schemas
    assert fits(INPUT, schemas.input) and not fits({**INPUT, "lines": [{"number": 1}]}, schemas.input)
    assert fits(PAY, schemas.events["Pay"]) and not fits({**PAY, "type": "Ship"}, schemas.events["Pay"])
    assert schemas.events["Ship"]["required"] == ["type", "is_insured"]
    assert fits({"type": "Pay", "cents": 5}, client.get("/charts/bill%2Fé").json()["schemas"]["events"]["Pay"])
    assert client.get("/charts/plain").json()["schemas"] == {"input": None, "events": {}}


@pytest.mark.parametrize(
    ("start", "is_valid"),
    [
        ({"machine": "order", "input": INPUT}, True),
        ({"machine": "order"}, False),
        ({"machine": "order", "input": {**INPUT, "lines": [{"number": 1}]}}, False),
        ({"machine": "bill/é", "input": {"lines": [], "then": {"lines": [{"number": 1}]}}}, True),
        ({"machine": "bill/é", "input": INPUT}, False),
        ({"machine": "plain", "input": {"any": "thing"}}, True),
    ],
)
def test_the_document_allows_the_starts_that_the_api_takes(client, start, is_valid):
    document = client.get("/openapi.json").json()
    assert fits(start, body(document, "/instances"), document) is is_valid
    assert client.post("/instances", json=start).status_code == (201 if is_valid else 422)


def test_models_with_one_name_stay_apart_and_every_reference_resolves(client):
    text = client.get("/openapi.json").text
    document = client.get("/openapi.json").json()
    components = document["components"]["schemas"]
    assert client.get("/openapi.json").text == text
    assert all(re.fullmatch(r"[\w.-]+", name, re.ASCII) for name in components)
    assert set(re.findall(r'"\$ref": ?"(.*?)"', text)) <= {f"#/components/schemas/{name}" for name in components}
    events = [each["$ref"].rpartition("/")[2] for each in body(document, "/instances/{id}/events")["anyOf"][:-2]]
    assert [name for name in events if fits(PAY, components[name], document)] == ["order.event.Pay"]
    assert len([name for name in events if fits({"type": "Pay", "cents": 5}, components[name], document)]) == 1
    assert list(components["Start"]["properties"]) == ["machine", "id", "input"]


def test_without_models_a_start_is_described_plainly(tmp_path):
    with perdure.Engine(f"sqlite:///{tmp_path}/a.db", [ORDER]) as engine:
        assert body(create_app(engine).openapi(), "/instances") == {"$ref": "#/components/schemas/Start"}


def test_a_422_lists_the_fields_at_fault(client):
    refused = client.post("/instances", json={"machine": "order", "id": "a", "input": {"lines": [{"sku": "s"}]}})
    assert (refused.status_code, list(refused.json()["fields"])) == (422, ["email", "lines[0].price"])
    client.post("/instances", json={"machine": "order", "id": "a", "input": INPUT}).raise_for_status()
    refused = client.post("/instances/a/events", json={**PAY, "amount": "0", "method": "cash"})
    assert (refused.status_code, list(refused.json()["fields"])) == (422, ["amount", "method"])
    assert list(client.post("/instances", json={"id": 1.5}).json()["fields"]) == ["machine", "id"]
