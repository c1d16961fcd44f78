import re
import runpy
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "".join((DOCS / page).read_text(encoding="utf-8") for page in ("command.md", "recipes.md"))
    for name, content in re.findall(r"```(?:yaml|python)\n# (\S+)\n(.*?)```", text, re.DOTALL):
        Path(name).write_text(content, encoding="utf-8")


def test_the_fastapi_recipe():
    with TestClient(runpy.run_path("api.py")["app"]) as client:
        assert [client.post("/doors/front/open").json()["outcome"] for _ in range(2)] == ["applied", "ignored"]
