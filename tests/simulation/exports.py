"""An export of one order and its children, which can be imported while all other instances stay."""

import io
import json
from dataclasses import dataclass


@dataclass
class Export:
    lines: list
    # The lives that an import of it begins.
    family: list


def export(engine, record, id):
    """None if the order is not there."""
    file = io.StringIO()
    engine.export_to(file)
    if id not in record.current:
        return None
    family = record.exported(id)
    ids, (header, *lines, _) = {life.id for life in family}, file.getvalue().splitlines()
    lines = [line for line in lines if id in line and _owner(json.loads(line)) in ids]
    return Export([header, *lines, json.dumps({"rows": len(lines)})], family)


def _owner(row):
    return row["id"] if row["table"] == "instances" else row.get("instance")
