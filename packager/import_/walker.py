"""Walks a model's nodes, into subgraphs and functions too, and adds them to one flat graph."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto
from onnx.defs import OpSchema

from packager.errors import PackagerError
from packager.import_ import (  # noqa: F401 - HANDLERS
    control_flow,
    labels,
    ml,
    optimizers,
    random_draws,
    rotary,
    selections,
    sequences,
    static_values,
    variants,
)
from packager.import_.bodies import Body, BodyNode, function_body, graph_body, malformed
from packager.import_.broadcasts import ignores_rank, stretched
from packager.import_.builder import GraphBuilder
from packager.import_.call import HANDLERS, Item, OperatorCall
from packager.import_.computed_lists import import_computed
from packager.import_.definitions import add_defined, plain
from packager.import_.measurements import Measurements
from packager.import_.model_file import domain_of, opsets_of, qualified
from packager.import_.refusals import BlockedError, NeedsFixedSize, Refused, Unsupported
from packager.import_.schemas import (
    check_node,
    default_attributes,
    find_schema,
    has_body,
    meaningful_attributes,
    schema_body,
)
from packager.import_.tensors import DamagedTensorError
from packager.ir.graph import Value
from packager.ir.limits import LIST, NESTING, NODES, LimitError
from packager.ir.sizes import RangeError, collect_requirements, demand
from packager.topi.folding import SureFailureError
from packager.topi.registry import OPERATORS
from packager.topi.tensor import OperatorError, require

Slot: TypeAlias = Item | Refused
Attributes: TypeAlias = Mapping[str, AttributeProto]

# What a definition raises when it is given something that it did not foresee, which is a bug.
_FAULTS = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)
_EXPANDS = "the model's loops and functions expand to {} nodes or more"
_LONGEST_PREFIX = 1024  # characters, since every node within a call repeats them


@dataclass(frozen=True)
class _Scope:
    opsets: Mapping[str, int]
    names: ChainMap[str, Slot] = field(default_factory=ChainMap)
    attributes: Attributes = field(default_factory=dict)  # of the enclosing function's caller
    prefix: str = ""  # for the names of nodes
    within: str = ""  # for messages: the node of the model whose function this is
    depth: int = 0
    nodes: Sequence[BodyNode] = ()  # of the graph or function
    is_trial: bool = False


class _StopError(PackagerError):
    """Ends the walk at once, where other errors only refuse a node."""


class _MisfitError(OperatorError):
    """The node's inputs do not fit it. What Packager lacks is told apart by its way out."""


class Walker:
    def __init__(
        self, model: onnx.ModelProto, path: Path | None, measurements: Measurements
    ) -> None:
        self.builder = GraphBuilder(measurements)
        self._path = path
        self._opsets = opsets_of(model.opset_import)
        self._functions = {(domain_of(f.domain), f.name, f.overload): f for f in model.functions}
        self._weights: dict[tuple[Body, str], Value | Refused] = {}
        self._bodies: dict[tuple[int, tuple[bool, ...]], Body] = {}
        self._constants: dict[tuple[int, ...], tuple[Attributes, Sequence[Item]]] = {}
        self._min_nodes_of: dict[Body, int] = {}
        self._walked = 0
        self._reasons: set[str] = set()

    def walk(self, body: Body, inputs: Mapping[str, Slot]) -> list[Slot]:
        return list(map(self._of_sure_rank, self._run(body, inputs, _Scope(self._opsets))))

    def _of_sure_rank(self, item: Slot) -> Slot:
        reason = isinstance(item, Value) and self.builder.loose_ranks.get(item)
        return Refused(reason) if reason else item

    def _run(self, body: Body, arguments: Mapping[str, Slot], outer: _Scope) -> list[Slot]:
        self._check_room(self._min_nodes(body, outer.depth, outer.within))
        names = outer.names.new_child(dict(arguments))
        scope = replace(outer, names=names, depth=outer.depth + 1, nodes=body.nodes)
        for name in (*(name for node in body.nodes for name in node.reads), *body.outputs):
            if name in body.weights and name not in arguments:
                scope.names[name] = self._weight(body, name)
        for name in body.captured:
            if name not in scope.names:
                reader = next((node for node in body.nodes if name in node.reads), "an output")
                raise malformed(f"{reader} needs {name!r}, which nothing defines")
        self._import_all(body.nodes, scope)
        return [scope.names[name] if name else None for name in body.outputs]

    def _import_all(self, nodes: Sequence[BodyNode], scope: _Scope) -> None:
        is_models_own = scope.depth == 1 and not scope.is_trial
        for node in nodes:
            self._walked += 1
            results = self._import_or_refuse(node, scope)
            for number, name in enumerate(node.proto.output):
                if name:
                    scope.names[name] = results if isinstance(results, Refused) else results[number]
                    if is_models_own and isinstance(value := scope.names[name], Value):
                        is_plain = value not in self.builder.labels
                        value.source = value.source or (name if is_plain else None)

    def _fits(self, node: BodyNode, scope: _Scope, results: Sequence[Item]) -> bool:
        """Trials do not nest, which would take exponential time."""
        if scope.is_trial:
            return True
        made: dict[str, Slot] = dict(zip(node.proto.output, results, strict=False))
        with self.builder.trial(keeps=False):
            inner = replace(scope, names=scope.names.new_child(made), is_trial=True)
            self._import_all(scope.nodes[scope.nodes.index(node) + 1 :], inner)
        return not _refused_among(list(made.values()))

    def _check_room(self, nodes: int) -> None:
        if (total := self._walked + nodes) > NODES.most:
            raise _StopError(NODES.error(_EXPANDS.format(NODES.amount(total))))

    def _min_nodes(self, body: Body, depth: int, within: str) -> int:
        """With the functions that it is sure to call, counted without expanding them."""
        if depth > NESTING.most:
            excess = f"{within or 'a subgraph'} calls itself, or nests too deeply"
            raise _StopError(NESTING.error(excess))
        if body not in self._min_nodes_of:
            self._min_nodes_of[body] = len(body.nodes) + sum(
                self._min_nodes(self._body(node, function), depth + 1, within or str(node))
                for node in body.nodes
                if (function := self._function(node.proto))
            )
        return self._min_nodes_of[body]

    def _function(self, proto: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self._functions.get((domain_of(proto.domain), proto.op_type, proto.overload))

    def _body(self, node: BodyNode, function: onnx.FunctionProto) -> Body:
        """Of one of the model's own functions, as the node calls it."""
        key = id(function), tuple(map(bool, node.proto.output))
        if key not in self._bodies:
            self._bodies[key] = function_body(function, node.proto.output)
        return self._bodies[key]

    def _trips(self, count: int) -> Iterator[int]:
        """Those to come are taken to be like the smallest so far, once there have been two."""
        least = NODES.most
        for number in range(count):
            if number >= 2:
                self._check_room(least * (count - number))
            before = self._walked
            yield number
            least = min(least, self._walked - before)

    def _weight(self, body: Body, name: str) -> Value | Refused:
        """Read once, though a loop comes here on every trip."""
        if (body, name) not in self._weights:
            try:
                self._weights[body, name] = labels.stored(
                    self.builder, name, body.weights[name], self._path
                )
            except DamagedTensorError as error:
                reader = next((f"{node}: " for node in body.nodes if name in node.proto.input), "")
                self._weights[body, name] = Refused(f"{reader}{error}", is_data=False)
            except PackagerError as error:
                self._weights[body, name] = Refused(str(error), is_data=False)
        return self._weights[body, name]

    def _import_or_refuse(self, node: BodyNode, scope: _Scope) -> Sequence[Slot] | Refused:
        inputs = [scope.names[name] if name else None for name in node.proto.input]
        label = f"{node} in {scope.within}" if scope.within else str(node)
        try:
            with collect_requirements() as found:
                results = self._import(node, inputs, scope)
            for each in found:  # a node within this one has named itself
                is_named = each.reason in self._reasons
                self._reasons.add(reason := each.reason if is_named else f"{label}: {each.reason}")
                demand(each.condition, reason)
            if not isinstance(results, Refused):
                wanted = node.proto.output[len(results) :]
                require(not any(wanted), f"it gives only {len(results)} outputs")
            return results
        except BlockedError as blocked:
            return blocked.refused
        except _StopError:
            raise
        except LimitError as error:
            raise _StopError(f"{label}: {error}") from None
        except RangeError as error:
            cause = NeedsFixedSize(f"{label}: {error}", error.dimensions)
            return Refused(cause, _refused_among(inputs))
        except OperatorError as error:
            message, is_failure = f"{label}: {error}", isinstance(error, _MisfitError)
        except PackagerError as error:
            message, is_failure = str(error), isinstance(error, SureFailureError)
        except _FAULTS as error:
            types = ", ".join(str(item.type) for item in inputs if isinstance(item, Value))
            raise _StopError(
                f"internal error at {label}, with the inputs {types}: {error!r}\n"
                "  report this as a bug; onnx.checker tells if the model is at fault too"
            ) from error
        return Refused(message, _refused_among(inputs), is_failure=is_failure)

    def _import(
        self, node: BodyNode, inputs: Sequence[Slot], scope: _Scope
    ) -> Sequence[Slot] | Refused:
        proto, domain = node.proto, domain_of(node.proto.domain)
        attributes = _resolved(proto, scope)
        LIST.check(len(inputs), "it has {} inputs")
        if function := self._function(proto):
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            apart = replace(scope, names=ChainMap())
            body = self._body(node, function)
            return self._expand(node, function, body, inputs, defaults | attributes, apart)
        opset = scope.opsets.get(domain, 0)
        schema = find_schema(proto.op_type, domain, opset)
        if schema is None or not is_supported(schema):
            return self._unsupported(node, inputs, scope)
        if schema.deprecated:
            opset = schema.since_version  # later opsets change nothing about it
        if self.builder.loose_ranks and not ignores_rank(self.builder, proto.op_type, inputs):
            inputs = list(map(self._of_sure_rank, inputs))
        items = [item for item in inputs if not isinstance(item, Refused)]
        if len(items) < len(inputs):
            return self._blocked(node, inputs, scope)
        attributes = meaningful_attributes(schema, attributes)
        check_node(schema, items, len(proto.output), attributes)
        if labels.are_copied(self.builder, proto.op_type, items, attributes):
            return items
        if not _is_native(schema):
            function = schema_body(schema, opset, proto, attributes, items)
            defaults = default_attributes(schema)
            body = function_body(function, proto.output)
            return self._expand(node, function, body, inputs, defaults | attributes, scope)
        if proto.op_type == "Constant":
            return self._constant(node, opset, attributes, scope)
        call = self._call(node, opset, attributes, scope)

        if proto.op_type == "Concat":
            items = labels.with_shared_labels(call, items)

        def ordinary(*given: Item) -> Sequence[Item]:
            if handler := HANDLERS.get(qualified(proto.op_type, domain)):
                return handler(call, *given)
            return add_defined(call, schema, [x if isinstance(x, Value) else None for x in given])

        try:
            results = import_computed(call, schema, stretched(call, items), ordinary)
        except OperatorError as error:
            raise error if "\n" in str(error) else _MisfitError(str(error)) from None
        labels.pass_on(self.builder, proto.op_type, items, results)
        return results

    def _constant(
        self, node: BodyNode, opset: int, attributes: Attributes, scope: _Scope
    ) -> Sequence[Item]:
        """Read once, as a weight is. The attributes are kept, so that their ids stay theirs."""
        key = tuple(map(id, attributes.values()))
        if key not in self._constants:
            call = self._call(node, opset, attributes, scope)
            self._constants[key] = attributes, static_values.constant(call)
        return self._constants[key][1]

    def _call(
        self, node: BodyNode, opset: int, attributes: Attributes, scope: _Scope
    ) -> OperatorCall:
        name = scope.prefix + node.name

        def run(body: Body, arguments: Sequence[Item], tag: str) -> list[Item]:
            fed = [name for name in body.inputs if name not in body.weights]
            require(len(fed) == len(arguments), f"its subgraph must have {len(arguments)} inputs")
            inner = replace(scope, prefix=f"{name}{tag}/"[-_LONGEST_PREFIX:]) if tag else scope
            results = self._run(body, dict(zip(fed, arguments, strict=True)), inner)
            if node.proto.op_type != "If":
                results = list(map(self._of_sure_rank, results))
            if refused := _refused_among(results):
                raise BlockedError(Refused(None, refused, any(r.is_data for r in refused)))
            items = [item for item in results if not isinstance(item, Refused)]
            labels.require_none(self.builder, items, "its subgraph gives")
            return items

        attrs: dict[str, Any] = {
            key.lower(): node.subgraphs.get(key) or graph_body(attribute.g)
            if attribute.type == AttributeProto.GRAPH
            else plain(onnx.helper.get_attribute_value(attribute))
            for key, attribute in attributes.items()
        }
        outputs = tuple(output and scope.prefix + output for output in node.proto.output)
        op = node.proto.op_type
        captured = (scope.names.get(n) for body in node.subgraphs.values() for n in body.captured)
        has_data = any(isinstance(x, Value) and self.builder.depends_on_data(x) for x in captured)
        walks = run, self._trips, functools.partial(self._fits, node, scope)
        return OperatorCall(
            op, name, opset, attrs, outputs, self.builder, self._path, *walks, has_data
        )

    def _expand(
        self,
        node: BodyNode,
        function: onnx.FunctionProto,
        body: Body,
        inputs: Sequence[Slot],
        attributes: Attributes,
        scope: _Scope,
    ) -> list[Slot]:
        require(len(inputs) <= len(function.input), f"it takes only {len(function.input)} inputs")
        arguments: dict[str, Slot] = dict.fromkeys(function.input)
        arguments.update(zip(function.input, inputs, strict=False))
        inner = replace(
            scope,
            opsets={**scope.opsets, **opsets_of(function.opset_import)},
            attributes=attributes,
            prefix=f"{scope.prefix}{node.name}/"[-_LONGEST_PREFIX:],
            within=scope.within or str(node),
        )
        return self._run(body, arguments, inner)

    def _is_data(self, item: Slot) -> bool:
        if isinstance(item, Value):
            return not self.builder.is_constant(item)
        return item.is_data if isinstance(item, Refused) else any(map(self._is_data, item or ()))

    def _unsupported(self, node: BodyNode, inputs: Sequence[Slot], scope: _Scope) -> Refused:
        proto, domain = node.proto, domain_of(node.proto.domain)
        operator = qualified(proto.op_type, domain)
        if domain not in scope.opsets:
            operator += " (from a domain that the model does not import)"
        elif onnx.defs.has(proto.op_type, domain) and not find_schema(
            proto.op_type, domain, scope.opsets[domain]
        ):
            operator += f" (not in opset {scope.opsets[domain]})"
        reads = [name for name, x in zip(proto.input, inputs, strict=True) if self._is_data(x)]
        cuts = (tuple(reads), tuple(filter(None, proto.output))) if scope.depth == 1 else ()
        cause = Unsupported(operator, scope.prefix + node.name, *cuts)
        return Refused(cause, _refused_among(inputs))

    def _blocked(self, node: BodyNode, inputs: Sequence[Slot], scope: _Scope) -> Refused:
        """The node cannot be judged without its inputs, but its subgraphs' operators can."""
        earlier = _refused_among(inputs)
        for body in node.subgraphs.values():
            arguments = dict.fromkeys(body.inputs, Refused(is_data=False))
            earlier += _refused_among(self._run(body, arguments, scope))
        is_data = node.proto.op_type not in ("Shape", "Size") and any(map(self._is_data, inputs))
        return Refused(None, earlier, is_data)


def _refused_among(items: Sequence[Slot]) -> tuple[Refused, ...]:
    return tuple(item for item in items if isinstance(item, Refused))


def _resolved(proto: onnx.NodeProto, scope: _Scope) -> dict[str, AttributeProto]:
    """A reference to an attribute that the function's caller left out leaves this one out."""
    return {
        a.name: scope.attributes[a.ref_attr_name] if a.ref_attr_name else a
        for a in proto.attribute
        if not a.ref_attr_name or a.ref_attr_name in scope.attributes
    }


def _is_native(schema: OpSchema) -> bool:
    name = qualified(schema.name, schema.domain)
    return name in HANDLERS or name in OPERATORS


def is_supported(schema: OpSchema) -> bool:
    return _is_native(schema) or has_body(schema)
