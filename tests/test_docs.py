import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
PAGES = ("charts", "testing", "engine", "own-host", "versions", "tutorial", "python", "flow", "finding")
PAGES += ("xstate", "proofs", "data", "events")


def test_the_examples_in_the_docs_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    text = "".join((DOCS / f"{page}.md").read_text(encoding="utf-8") for page in PAGES)
    for name, chart in re.findall(r"```(?:yaml|python)\n# (\S+\.\w+)\n(.*?)```", text, re.DOTALL):
        Path(name).write_text(chart, encoding="utf-8")
    examples, names = re.findall(r"```python\n(.*?)```", text, re.DOTALL), {}
    assert examples
    for example in examples:
        exec(example, names)


def test_every_link_leads_somewhere():
    for page in (DOCS.parent / "README.md", *DOCS.glob("*.md")):
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert not anchor or anchor in anchors, f"{page.name} links to {target}#{anchor}"
