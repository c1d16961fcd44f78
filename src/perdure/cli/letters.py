"""What `retry` and `skip` do alike with a dead letter, which may have no instance."""

from perdure.cli import output
from perdure.engine.backend import Backend
from perdure.engine.engine import Engine


def owner(engine: Engine, letter: str) -> str | None:
    """The instance that holds a dead letter, if one does."""
    found = Backend(engine).dead_letter(letter)
    return found[1] if found else None


def report(engine: Engine, verb: str, letter: str, instance: str | None, wants_json: bool) -> None:
    if instance is not None:
        output.changed(f"{verb} the dead letter of", engine.get(instance), wants_json)
    elif wants_json:
        output.as_json({"dead_letter": letter})
    else:
        output.line(f"{verb} the dead letter ", (letter, "bold"))
