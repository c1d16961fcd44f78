from perdure.cli import output
from perdure.cli.options import subcommand, wants_json
from perdure.cli.target import existing_engine


@subcommand()
def limits_command() -> None:
    """Show the workers' limits, with how many attempts run under each and how many instances wait."""
    with existing_engine() as engine:
        found = engine.limits()
    if wants_json():
        output.as_json(found)
    elif not found:
        output.note("No worker has started with a limit")
    else:
        rows: list[list[output.Cell]] = [
            [it.function, "; ".join(map(str, it.limits)), str(it.running), f"{it.waiting}{'+' if it.is_capped else ''}"]
            for it in found
        ]
        output.table(rows, ["FUNCTION", "LIMITS", "RUNNING", "WAITING"])
