"""The public surface as lines of text. After adding to it on purpose, run `python -m tests.compatibility.surface`."""

import dataclasses
import importlib
import inspect
from pathlib import Path

import click

import perdure
from perdure.cli import main
from perdure.web import create_app

PINNED = Path(__file__).with_name("surface.txt")
PACKAGES = ["", ".analysis", ".django", ".django.testing", ".durable", ".sources", ".testing", ".web"]
PACKAGES += [f".hosts.{name}" for name in ("inngest", "rivet", "temporal")]

# What hosts use across packages, and users do not.
OF_HOSTS = {"accept", "accept_input", "begin", "child", "definition", "family", "is_typed", "paths", "step"}
INTERNAL = {
    "Machine": {*OF_HOSTS, "__init__"},
    "Chart": OF_HOSTS,
    "Snapshot": {"configuration", "ledger", "__init__"},
    "Migration": {"context_for", "fit"},
    "Action": {"callee", "__init__"},
    "StartActor": {"callee", "__init__"},
    "State": {"__init__"},
    "Invoke": {"__init__"},
    "Transition": {"__init__"},
}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    bare = [each.replace(default=...) if " at 0x" in repr(each.default) else each for each in bare]
    return str(inspect.Signature(bare))


def members(name, kind):
    fields = [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    own = {
        key: value
        for base in reversed(kind.__mro__)
        if base.__module__.startswith("perdure")
        for key, value in vars(base).items()
    }
    for key in sorted({*fields, *own} - INTERNAL.get(kind.__name__, set())):
        if not key.startswith(("_", "test_")) or key == "__init__":
            yield f"{name}.{key}{signature(own[key]) if inspect.isfunction(own.get(key)) else ''}"


def names():
    for package in PACKAGES:
        module = importlib.import_module(f"perdure{package}")
        for key in sorted(module.__all__):
            name, value = f"perdure{package}.{key}", getattr(module, key)
            if inspect.isclass(value):
                bases = [base.__name__ for base in value.__mro__[1:-1] if issubclass(value, Exception)]
                yield f"{name}{': ' + ', '.join(bases) if bases else ''}"
                yield from members(name, value)
            else:
                yield f"{name}{signature(value) if inspect.isfunction(value) else ''}"


def commands():
    context = click.Context(main)
    for name in main.list_commands(context):
        parameters = main.get_command(context, name).params
        arguments = [each.name for each in parameters if isinstance(each, click.Argument)]
        yield " ".join(["command", name, *arguments])
        for flag in sorted(flag for each in parameters if isinstance(each, click.Option) for flag in each.opts):
            yield f"command {name} {flag}"


def routes():
    for path, operations in sorted(create_app(perdure.Engine()).openapi()["paths"].items()):
        for method, operation in sorted(operations.items()):
            yield f"route {method.upper()} {path}"
            for each in operation.get("parameters", ()):
                if each["in"] != "path":
                    yield f"route {method.upper()} {path} {each['in']} {each['name']}"


def surface():
    return [*names(), *commands(), *routes()]


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n", encoding="utf-8")
