"""Seeded damage to valid models: to their structure, or to their bytes."""

import functools
import random
from contextlib import suppress
from dataclasses import dataclass

import classical_cases
import numpy as np
import onnx
from edge_cases import CASES
from huge_models import branches, functions, graph, loops, sparse
from onnx import AttributeProto, TensorProto, helper, numpy_helper
from onnx_text import feeds_for
from random_graphs import random_graph
from support import Net

from conformance.cases import all_cases
from packager.import_.survey import nested_nodes
from packager.onnx_backend import shape_inputs

_LARGEST_SEED = 100_000  # bytes
_INTEGERS = (0, 0, 1, 1, -1, -1, 2, 2, 3, 4, 5, -2, -7, 64, 2**31, -(2**31), 2**63 - 1, -(2**63))
_FLOATS = (0.0, 1.0, -1.0, 0.5, 2.5, 1e-30, 3e38, -3e38, np.inf, -np.inf, np.nan)
_STRINGS = (b"", b"\xff\xfe", b"NOTSET", b"SAME_UPPER", b"linear", b"max", b"Relu", b"...ij->ji")


@dataclass(frozen=True)
class Seed:
    operator: str
    model: bytes
    feeds: dict


@functools.cache
def seeds():
    """By operator, so that one with few cases is chosen as often as one with many."""
    found = []
    for case in all_cases():
        model = onnx.ModelProto.FromString(case.model)
        feeds = {i.name: array for i, array in zip(model.graph.input, case.inputs, strict=True)}
        for name in shape_inputs(model.graph):
            _store(model, feeds, name)
        if "_expanded" not in case.name:
            found.append(Seed(case.operator, model.SerializeToString(), feeds))
    for name, make in CASES.items():
        found.append(Seed(name, make(net := Net()).SerializeToString(), net.feeds))
    for number in range(8):
        model, feeds = random_graph(number, steps=8)
        found.append(Seed(f"random graph {number}", model.SerializeToString(), feeds))
    for name, model in _structured_models().items():
        found.append(Seed(name, model.SerializeToString(), feeds_for(model)))
    by_operator = {}
    for seed in found:
        if len(seed.model) + sum(array.nbytes for array in seed.feeds.values()) < _LARGEST_SEED:
            by_operator.setdefault(seed.operator, []).append(seed)
    return list(by_operator.values())


def _structured_models():
    """What the node cases lack, or have only with inputs that are no tensors."""
    sequences = """
        a = SplitToSequence<axis = 1>(x, two)  b = SequenceInsert(a, x, two)
        c = SequenceErase(b, two)  n = SequenceLength(c)  m = Sub(n, two)  d = SequenceAt(c, m)
        e = SequenceMap(c, d) <body = f (float p, float q) => (float r) { r = Add(p, q) }>
        o = Optional(e)  g = OptionalGetElement(o)  y = ConcatFromSequence<axis = 0>(g)"""
    return {
        "loops": loops(2, 3),
        "loops on a condition": loops(2, 3, "Not(stop)"),
        "functions": functions(3, 2),
        "branches": branches(3),
        "sparse": sparse(2, 3),
        "sequences": graph(sequences, "float[2, 4]", "int64 two = {2}"),
    }


@functools.cache
def classical_seeds():
    """Each node of those cases that takes and gives numbers, as a model."""
    by_operator = {}
    for name in classical_cases.CASES:
        whole, feeds = classical_cases.made(name)
        for node in whole.graph.node:
            has_strings = any("strings" in each.name for each in node.attribute)
            if set(node.input) <= set(feeds) and not has_strings and node.ByteSize() < 10_000:
                net = Net()
                net.nodes, net.feeds = [node], {name: feeds[name] for name in node.input}
                model = classical_cases.finished(net, node.output, classical_cases.CASES[name][1])
                seed = Seed(node.op_type, model.SerializeToString(), net.feeds)
                by_operator.setdefault(node.op_type, []).append(seed)
    return list(by_operator.values())


def mutant(number, pool=seeds):
    """The bytes of a model, and the inputs that it probably takes."""
    rng = random.Random(number)
    seed = rng.choice(rng.choice(pool()))
    if rng.random() < 0.15:
        return _with_damaged_bytes(seed.model, rng), seed.feeds
    model, feeds = onnx.ModelProto.FromString(seed.model), dict(seed.feeds)
    for _ in range(rng.choice((1, 1, 1, 2, 3))):
        bodies = (model.graph, *model.functions)
        if nodes := [node for body in bodies for node in nested_nodes(body.node)]:
            (mutate,) = rng.choices(list(_MUTATIONS), list(_MUTATIONS.values()))
            mutate(model, feeds, rng.choice(nodes), rng)
    # Stale shapes would make onnxruntime refuse what has become another valid model.
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.ClearField("type")
    return model.SerializeToString(), feeds


def _with_damaged_bytes(content, rng):
    damaged = bytearray(content)
    for _ in range(rng.choice((1, 1, 2, 5))):
        # The nodes are at the start, and the inputs at the end.
        at = rng.randrange(-min(len(damaged), 300), min(len(damaged), 300))
        damaged[at] = rng.choice((0, 1, 2, 7, 127, 255, damaged[at] ^ 1, rng.randrange(256)))
    return bytes(damaged)


def _store(model, feeds, name):
    model.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))
    model.graph.input.remove(next(info for info in model.graph.input if info.name == name))


def _changed_list(values, choices, rng):
    values = list(values)
    kind = rng.randrange(6) if values else 0
    if kind == 0:
        values += rng.choices(choices, k=rng.choice((1, 2, 4)))
    elif kind == 1:
        del values[rng.randrange(len(values)) :]
    else:
        values[rng.randrange(len(values))] = rng.choice(choices)
    return values


def _change_value(attribute, rng):
    for field, choices in (("i", _INTEGERS), ("f", _FLOATS), ("s", _STRINGS)):
        plural = {"i": "ints", "f": "floats", "s": "strings"}[field]
        kind = AttributeProto.AttributeType.Name(attribute.type).lower()
        if kind == plural:
            getattr(attribute, plural)[:] = _changed_list(getattr(attribute, plural), choices, rng)
        elif kind == plural[:-1]:
            setattr(attribute, field, rng.choice(choices))
    if attribute.type == AttributeProto.TENSOR:
        _damage_tensor(attribute.t, rng)
    elif attribute.type == AttributeProto.GRAPH:
        ports = rng.choice((attribute.g.input, attribute.g.output))
        _drop_or_repeat(ports, rng)


def _drop_or_repeat(items, rng):
    if items and rng.random() < 0.5:
        del items[rng.randrange(len(items))]
    elif items:
        items.append(rng.choice(items))


def _attribute(model, feeds, node, rng):
    """One that the node has, or one that its operator could have."""
    if node.attribute and rng.random() < 0.5:
        _change_value(rng.choice(node.attribute), rng)
    elif onnx.defs.has(node.op_type, node.domain) and (
        known := onnx.defs.get_schema(node.op_type, node.domain).attributes
    ):
        name = rng.choice(sorted(known))
        own = next((each for each in node.attribute if each.name == name), None)
        _change_value(own or node.attribute.add(name=name, type=known[name].type.value), rng)


def _attribute_list(model, feeds, node, rng):
    if node.attribute and rng.random() < 0.5:
        rng.choice(node.attribute).type = rng.randrange(15)
    else:
        _drop_or_repeat(node.attribute, rng)


def _wiring(model, feeds, node, rng):
    """This makes cycles and repeated names too."""
    names = [n for each in model.graph.node for n in (*each.input, *each.output)] + ["", "", "new"]
    ports = rng.choice((node.input, node.input, node.output))
    ports[:] = _changed_list(ports, names, rng)


def _reshaped(array, rng):
    shape = _changed_list(array.shape, (0, 1, 1, 2, 3, 5), rng)
    return np.resize(array, shape) if array.size else np.ones(shape, array.dtype)


def _retyped(array, dtype):
    with np.errstate(all="ignore"):
        return array.astype(dtype)


def _revalued(array, rng):
    array = array.copy()
    if array.size:
        choices = _FLOATS if array.dtype.kind == "f" else _INTEGERS
        array.flat[rng.randrange(array.size)] = _retyped(np.array(rng.choice(choices)), array.dtype)
    return array


_DTYPES = ("bool", "uint8", "int8", "int32", "int64", "uint64", "float16", "float32", "float64")


def readable_weights(model):
    arrays = {}
    for tensor in model.graph.initializer:
        with suppress(ValueError, TypeError, KeyError, onnx.checker.ValidationError):
            arrays[tensor.name] = numpy_helper.to_array(tensor)
    return arrays


def _operands(model, feeds, node, rng):
    """One input or weight changes, or all that are alike do, which more often stays valid."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    arrays = readable_weights(model) | feeds
    if not (names := [name for name in node.input if name in arrays]):
        return
    name = rng.choice(names)
    old, kind, is_spread = arrays[name], rng.randrange(4), rng.random() < 0.5
    if kind == 0:
        dtype = rng.choice(_DTYPES)
        alike = [n for n in arrays if n == name or (is_spread and arrays[n].dtype == old.dtype)]
        changed = {n: _retyped(arrays[n], dtype) for n in alike}
    elif kind == 1 and name in stored:
        changed = {name: _revalued(old, rng)}
    else:
        alike = [n for n in arrays if n == name or (is_spread and arrays[n].shape == old.shape)]
        state = rng.random()
        changed = {n: _reshaped(arrays[n], random.Random(state)) for n in alike}
    for name, array in changed.items():
        if name in stored:
            stored[name].CopyFrom(numpy_helper.from_array(array, name))
        else:
            feeds[name] = array
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        for info in (info for info in model.graph.input if info.name == name):
            info.type.CopyFrom(helper.make_tensor_type_proto(dtype, array.shape))


def _constant_input(model, feeds, node, rng):
    if names := [info.name for info in model.graph.input if info.name in feeds]:
        _store(model, feeds, rng.choice(names))


def _damage_tensor(tensor, rng):
    kind = rng.randrange(4)
    if kind == 0:
        tensor.raw_data = tensor.raw_data[: rng.randrange(len(tensor.raw_data) + 1)]
    elif kind == 1:
        tensor.dims[:] = _changed_list(tensor.dims, _INTEGERS, rng)
    elif kind == 2:
        tensor.data_type = rng.randrange(-1, 28)
    else:
        tensor.data_location = TensorProto.EXTERNAL


def _weight(model, feeds, node, rng):
    parts = (t for each in model.graph.sparse_initializer for t in (each.values, each.indices))
    if tensors := [*model.graph.initializer, *parts]:
        _damage_tensor(rng.choice(tensors), rng)


def _declaration(model, feeds, node, rng):
    ports = rng.choice((model.graph.input, model.graph.input, model.graph.output))
    if ports and (dims := rng.choice(ports).type.tensor_type.shape.dim) and rng.random() < 0.7:
        rng.choice(dims).dim_value = rng.choice(_INTEGERS)
    else:
        _drop_or_repeat(ports, rng)


def _opset(model, feeds, node, rng):
    newest = onnx.defs.onnx_opset_version()
    rng.choice(model.opset_import).version = rng.choice((-1, 0, 2**40, *range(1, newest + 2)))


def _operator(model, feeds, node, rng):
    node.op_type = rng.choice(rng.choice(seeds())).operator
    del node.attribute[:]


_MUTATIONS = {
    _attribute: 8,
    _operands: 10,
    _wiring: 3,
    _attribute_list: 2,
    _constant_input: 2,
    _weight: 1,
    _declaration: 2,
    _opset: 2,
    _operator: 2,
}
