"""A chart that is declared in Python, and is a machine from when it is first used."""

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

from perdure.chart.data import check, kind_name
from perdure.chart.load import read_chart
from perdure.chart.records import field_keys, from_data, is_model
from perdure.chart.writing import fields_by_name
from perdure.core.machine import TYPED, Machine
from perdure.core.models import refuse_unread
from perdure.errors import UsageError
from perdure.typed import derived
from perdure.typed.calling import Types
from perdure.typed.document import Draft, Node, Use, bind, refuse, source_of
from perdure.typed.signatures import Context, OfContext, Result
from perdure.typed.states import State


class HasContext(Protocol):
    @property
    def context(self) -> Mapping[str, Any]: ...


class Chart(Machine, State[Context]):
    """A chart in typed Python. It is its own outermost `State`, and goes wherever a `Machine` does.

    It is checked and compiled when it is first used, and cannot be added to after that.

    Args:
        id: The chart's id.
        context: A pydantic model or a dataclass. Its fields are the instance's data.
        version: The chart's version, such as `"2"` or `"1.10"`.
        input: The model that an instance is started with, if that is not the context. Its fields go to those of the
            context that have the same names, and a function gets it whole by a parameter `input`.
        parallel: Whether the chart's own states are regions, which are all active together.
        description: A note for readers and tools.
        tenant: The field of the context that says whose instance this is, or an expression such as
            `"context.customer.id"`. Where work has to wait, tenants take turns.
        priority: A field, an expression or a number from -1000 to 1000. Work of a higher priority goes first.
        index: The fields that `Engine.list` can filter and order by. It is a list of their names, or a mapping from a
            name to a field or an expression.
        correlation_keys: The fields by which a `Key` finds an instance, in the same forms.

    Raises:
        ChartError: `context` or `input` is not a model. Other faults are raised by the call that makes them, or when
            the chart is first used. Each names its file and line.

    Example:
        ```python
        order = perdure.Chart("order", Order)
        waiting, paid = order.state("waiting"), order.final("paid")
        waiting.on(Pay, to=paid)
        engine = perdure.Engine(url, [order])
        ```
    """

    def __init__(
        self,
        id: str,
        context: type[Context],
        *,
        version: str | int | None = None,
        input: type | None = None,
        parallel: bool = False,
        description: str | None = None,
        tenant: str | None = None,
        priority: str | int | None = None,
        index: derived.Named = (),
        correlation_keys: derived.Named = (),
    ) -> None:
        for model in (context, input or context):
            if not is_model(model):
                refuse(f"expected a pydantic model or a dataclass, not {model!r:.60}")
        self.id, self._lock, self._is_compiling = id, threading.RLock(), False
        root = Node(
            id=id,
            version=version,
            type="parallel" if parallel else None,
            description=description,
            tenant=derived.expression(context, tenant),
            priority=derived.expression(context, priority),
            index=derived.index(context, index or ()),
            correlation_keys=derived.correlation_keys(context, correlation_keys or ()),
        )
        State.__init__(self, Draft(Types(context, input or context)), root, id, "", id)
        if input is not None:
            root["context"] = Use(self._first_context, "value", "initial context", given_name="initial context")

    if not TYPE_CHECKING:  # With it, a type checker would allow any attribute.

        def __getattr__(self, name):
            if name not in Machine.__annotations__ or "_lock" not in vars(self):
                raise AttributeError(f"a Chart has no attribute {name!r}")
            self._compile()
            return vars(self)[name]

    def __repr__(self) -> str:
        return f"Chart({self.id!r})"

    def _first_context(self, input: Any) -> Any:
        types = self._draft.types
        given = fields_by_name(input, "input")
        fields = check({key: given[name] for name, key in field_keys(types.context).items() if name in given}, "input")
        refuse_unread(types.context, fields, "context", "give the input and the context the same model for it")
        return from_data(types.context, fields, "context")

    def _compile(self) -> None:
        with self._lock:
            if self._draft.is_closed:
                return
            if self._is_compiling:
                refuse(f"the chart {self.id!r} is among its own children", origin=self._node.origin)
            self._is_compiling = True
            try:
                vars(self).update(vars(self._machine()), whole=self)
                self._draft.is_closed = True
            finally:
                self._is_compiling = False

    def _machine(self) -> Machine:
        types, root = self._draft.types, self._node
        if not root.get("states"):
            refuse("the chart has no states", "add them with state() before the chart is used", root.origin)
        root["schemas"] = {"input": "input", "context": TYPED, "events": {it: f"event {it}" for it in types.events}}
        models = {"input": types.input, TYPED: types.context} | {f"event {k}": v for k, v in types.events.items()}
        bindings, source = bind(root, self._draft).extended(models=models), source_of(root)
        machine = Machine(*read_chart(source), bindings, source.problems)
        list(machine.family())  # A child's faults show now too.
        return machine

    def output(self, function: OfContext[Context, Result]) -> OfContext[Context, Result]:
        """A decorator for the function that gives the instance's result, whichever final state it ends in."""
        self._node["output"] = self._part("output").use(function, "value", "output")
        return function

    def context(self, of: HasContext) -> Context:
        """Read a context as this chart's model.

        Args:
            of: An `Instance` or a `Snapshot`.

        Returns:
            A copy. Changing it changes no instance.

        Raises:
            DataError: The context does not fit the model, as that of another chart or an older version may not.
            UsageError: `of` has no context.
        """
        stored = getattr(of, "context", None)
        if not isinstance(stored, Mapping):
            raise UsageError(f"expected an instance or a snapshot, not {kind_name(of)}")
        read: Context = from_data(self._draft.types.context, stored, "context")
        return read
