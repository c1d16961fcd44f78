"""Python's parser, made safe beside other threads."""

import ast
from contextlib import suppress

_TRIES = 20


def parse_expression(source: str) -> ast.expr:
    tree = parse(source, "eval")
    assert isinstance(tree, ast.Expression)
    return tree.body


def parse(source: str, mode: str = "exec") -> ast.AST:
    """Before Python 3.11.8, a parse fails if a garbage collection lets another thread parse in the middle of it.

    A lock would not do, since that thread may be the application's: formatting a traceback parses too.
    """
    for _ in range(_TRIES - 1):
        with suppress(SystemError):
            return ast.parse(source, mode=mode)
    return ast.parse(source, mode=mode)
