"""The commands for steps, streams, forks, journals, keys and erasure."""

import base64
import json

from perdure import Engine, Retry
from tests.long_work.private import PERSON, SECRET, is_stored, plant

URL = "sqlite:///perdure.db"


def test_an_operator_follows_forks_trims_encrypts_and_erases(perdure, monkeypatch):
    with Engine(URL, [PERSON], retry=Retry(max_retries=0)) as engine:
        plant(engine, "p")
        [child] = (each.id for each in engine.list(parent="p"))
    assert f'steps done: ["fetch"], progress: "{SECRET}"' in perdure("show", child).stdout
    assert f'progress  fetch, attempt 1: "{SECRET}"' in perdure("stream --timeout 0", child).stdout
    lines = perdure("stream p --after 3 --kind change --json").stdout.splitlines()
    assert [json.loads(line)["data"]["version"] for line in lines] == [4, 5]
    assert perdure.json("fork p --id f --set", '{"ref": "f"}')["context"]["ref"] == "f"
    assert "Already there" in perdure("fork p --id f").stdout
    perdure("trim p", status=2), perdure("trim p --keep 2", status=1, stdin="n")
    assert perdure.json("trim p --keep 2 --yes") == {"trimmed": 3}

    assert "no encryption_keys" in perdure("reencrypt", status=1).stderr
    monkeypatch.setenv("PERDURE_ENCRYPTION_KEY", "hush")
    assert "PERDURE_ENCRYPTION_KEYS" in perdure("show p", status=1).stderr
    monkeypatch.delenv("PERDURE_ENCRYPTION_KEY")
    monkeypatch.setenv("PERDURE_ENCRYPTION_KEYS", "hush")
    assert "hush" not in perdure("show p", status=1).stderr
    monkeypatch.setenv("PERDURE_ENCRYPTION_KEYS", base64.b64encode(b"k" * 32).decode())
    assert perdure.json("reencrypt")["reencrypted"] > 0 and not is_stored(URL)
    assert SECRET in perdure("show p").stdout
    assert "has no encryption_keys" in perdure("--app shop:engine list", status=1).stderr

    perdure("erase p", status=1, stdin="n")
    assert perdure.json("erase p --yes") == {"erased": 2}
    monkeypatch.delenv("PERDURE_ENCRYPTION_KEYS")
    assert "the database is encrypted" in perdure("show f", status=1).stderr
