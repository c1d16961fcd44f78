"""The parts of a chart as text, for diagrams and messages."""

from perdure.chart import model
from perdure.chart.data import dumps
from perdure.chart.expressions import Expression
from perdure.chart.model import Delay, Guard


def wording(part: Guard | Delay) -> str:
    """A guard or a value, much as it was written."""
    match part:
        case Expression():
            return " ".join(part.text.split())
        case model.Constant():
            return dumps(part.value)
        case model.Call() if part.args:
            return f"{part.name}({', '.join(map(wording, part.args))})"
        case model.Call() | model.Function():
            return part.name
        case model.InState():
            return f"in {part.reference}"
        case model.Matches():
            return " and ".join(f"event.{key} == {dumps(value)}" for key, value in part.pattern.items())
        case model.Logic():
            operands = [
                f"({wording(each)})" if _needs_brackets(each, part.operator) else wording(each)
                for each in part.operands
            ]
            return f"not {' '.join(operands)}" if part.operator == "not" else f" {part.operator} ".join(operands)
        case model.Deadline():
            return wording(part.at)
    return "…"


def _needs_brackets(operand: Guard, operator: str) -> bool:
    if isinstance(operand, model.Logic):
        return operand.operator not in ("not", operator)
    return isinstance(operand, Expression) and not {"and", "or", "if"}.isdisjoint(operand.text.split())
