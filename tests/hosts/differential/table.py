"""The table of hosts in the manual, which is the only place where a difference between hosts may be declared."""

from pathlib import Path

_TEXT = (Path(__file__).parents[3] / "docs" / "hosts.md").read_text(encoding="utf-8")
_LINES = next(block for block in _TEXT.split("\n\n") if block.startswith("| |")).splitlines()
_HEAD, _, *_BODY = ([cell.strip() for cell in line.split("|")[1:-1]] for line in _LINES)
_ROWS = {row[0]: dict(zip(_HEAD, row, strict=True)) for row in _BODY}


def declares(row, host, words):
    """Whether the host's cell in this row starts with these words. A row or host that the table lacks is an error."""
    return _ROWS[row][host].startswith(words)
