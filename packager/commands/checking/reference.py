"""onnxruntime's results for a model, to check ours against."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from packager.commands.checking.float_models import rounds, unround
from packager.commands.checking.half_models import element_types, widen
from packager.commands.checking.labels import add_elements, as_indices, drop_zip_maps
from packager.commands.checking.opsets import all_nodes, lower_opsets
from packager.commands.checking.ports import pass_as_float32, small_types
from packager.commands.checking.ties import add_noise_inputs, rankings, stepped_operands
from packager.errors import PackagerError, quote
from packager.import_.cuts import inferred_types, make_inputs, tensor_names
from packager.import_.model_file import read_model
from packager.import_.schemas import OLDEST_OPSET
from packager.import_.source import resolve_data_files
from packager.import_.survey import nested_nodes
from packager.runtime.manifest import constant_numbers

_LOG_ONLY_FATAL = 4
# A reference should not round a matmul's input, nor evict from a cache that a bundle lets grow.
_SHORTCUTS = {"MatMulNBits": "accuracy_level", "GroupQueryAttention": "sliding_window_cache"}
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def import_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime
    except ImportError as error:
        raise PackagerError(
            f"this needs onnxruntime, which cannot be imported: {error}\n"
            '  install the "verify" extra, aot-packager[verify], or run: pip install onnxruntime'
        ) from error
    return onnxruntime


class Reference:
    """The model as it is written, for inputs of the shapes of these. `output_names` may be inner
    tensors. If it `is_widened`, it computes and gives float32 in place of 16-bit floats. Each of
    the `perturbed` operands gets an input of noise. One that `is_ranged` takes other shapes too.
    One that `is_unrounded` is the float model behind a quantised one. Strings come as indices
    into their output's `labels`."""

    def __init__(
        self,
        path: Path,
        inputs: Mapping[str, np.ndarray],
        output_names: Sequence[str],
        constants: Mapping[str, Any],
        is_widened: bool = False,
        perturbed: Mapping[str, np.ndarray] | None = None,
        is_ranged: bool = False,
        is_unrounded: bool = False,
        labels: Mapping[str, Sequence[object]] | None = None,
    ) -> None:
        model = read_model(path)
        add_elements(model.graph, output_names)
        _check_names(model.graph, [*inputs, *constants], output_names, path)
        _start_at(model, inputs, constants)
        types = small_types(model)
        _cut(model.graph, output_names)
        _drop_unused_functions(model)
        drop_zip_maps(model)
        self._labels = labels or {}
        self._path, self._output_names = path, list(output_names)
        named = element_types(model)
        self.has_bfloat = onnx.TensorProto.BFLOAT16 in named
        self.has_half = self.has_bfloat or onnx.TensorProto.FLOAT16 in named
        # onnxruntime has hardly any kernel for bfloat16.
        self._is_widened = is_widened or self.has_bfloat
        self._types = {n: t for n, t in types.items() if not is_widened or t.itemsize == 1}
        self.varying = varying_tensors(model.graph, inputs)
        codes = self.varying & {n for node in model.graph.node if rounds(node) for n in node.output}
        self.quantised = varying_tensors(model.graph, codes)
        self.stepped_operands = stepped_operands(model.graph, self.varying - inputs.keys())
        self.rankings = rankings(model.graph)
        self.restamps = lower_opsets(model, path, _newest_opset)
        model.ir_version = min(model.ir_version, _newest_ir_version())
        folder = resolve_data_files(model, path)
        with self._explaining():
            self._feed = _feed(model.graph, inputs, constants)
            if is_ranged:
                _open_extents(model.graph, inputs)
            if self._is_widened:
                widen(model)
            self._noise = add_noise_inputs(model.graph, perturbed or {})
            if is_unrounded:
                self._noise |= unround(model.graph, self.varying)
                self._types = {}
            _turn_off_shortcuts(model)
            self._renamed = pass_as_float32(model.graph, types)
            self._session = _session(model, folder)

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        feed = {name: inputs.get(name, array) for name, array in self._feed.items()}
        if self._is_widened:
            halves = (name for name, array in feed.items() if "float16" in array.dtype.name)
            feed |= {name: feed[name].astype(np.float32) for name in halves}
        feed |= {new: feed.pop(old).astype(np.float32) for old, new in self._renamed.items()}
        feed |= {name: inputs.get(name, zeros) for name, zeros in self._noise.items()}
        with self._explaining():
            results = self._session.run(None, feed)
        outputs = (
            (
                name,
                as_indices(array, self._labels.get(name, ())) if array.dtype == object else array,
            )
            for name, array in zip(self._output_names, results, strict=True)
        )
        with np.errstate(over="ignore"):
            return {n: a.astype(self._types[n]) if n in self._types else a for n, a in outputs}

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # onnxruntime's errors share no other base
            reason = " ".join(str(error).split())
            for restamp in self.restamps:
                if blamed := [op for op in restamp.widened if op in reason]:
                    raise restamp.refusal(self._path, blamed, f": {reason}") from error
            raise PackagerError(
                f"onnxruntime cannot run {self._path}: {reason}\n"
                "  check that the bundle was built from this model, or upgrade onnxruntime"
            ) from error


def reference_outputs(
    path: Path,
    inputs: Mapping[str, np.ndarray],
    output_names: Sequence[str],
    constants: Mapping[str, Any],
    is_widened: bool = False,
) -> dict[str, np.ndarray]:
    """Of a single run."""
    return Reference(path, inputs, output_names, constants, is_widened).run(inputs)


def _session(model: onnx.ModelProto, data_folder: Path) -> Any:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _LOG_ONLY_FATAL
    options.add_session_config_entry(_DATA_FOLDER, os.fsencode(data_folder))
    # The bundle runs between two of its runs, and needs the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # On x86 without VNNI, its products of 8-bit integers saturate by default.
    options.add_session_config_entry("session.x64quantprecision", "1")
    # Its sums of trees depend on the threads, and so does the winner of a tied vote.
    if any(node.op_type.startswith("TreeEnsemble") for node in all_nodes(model)):
        options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
    )


@functools.cache
def _newest_ir_version() -> int:
    versions = range(onnx.IR_VERSION, 0, -1)
    return next((n for n in versions if _reads(n, {"": OLDEST_OPSET})), onnx.IR_VERSION)


@functools.cache
def _newest_opset(domain: str) -> int:
    versions = range(onnx.defs.onnx_opset_version(), 0, -1)
    readable = (n for n in versions if _reads(_newest_ir_version(), {"": OLDEST_OPSET, domain: n}))
    return next(readable, versions[0])


def _reads(ir_version: int, opsets: Mapping[str, int]) -> bool:
    """onnxruntime does not tell its limits, so this tries a model of one node."""
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Neg", "x", "y")], "probe", [x], [y])
    imports = [onnx.helper.make_opsetid(*opset) for opset in opsets.items()]
    try:
        _session(
            onnx.helper.make_model(graph, ir_version=ir_version, opset_imports=imports), Path()
        )
    except Exception:  # noqa: BLE001
        return False
    return True


def _turn_off_shortcuts(model: onnx.ModelProto) -> None:
    for node in (each for each in all_nodes(model) if each.op_type in _SHORTCUTS):
        for attribute in (each for each in node.attribute if each.name == _SHORTCUTS[node.op_type]):
            attribute.i = 0


def _drop_unused_functions(model: onnx.ModelProto) -> None:
    """They may hold operators that onnxruntime lacks."""
    unused = {(f.domain, f.name, f.overload): n for n, f in enumerate(model.functions)}
    pending = [model.graph.node]
    while pending:
        for node in nested_nodes(pending.pop()):
            if (number := unused.pop((node.domain, node.op_type, node.overload), None)) is not None:
                pending.append(model.functions[number].node)
    for number in sorted(unused.values(), reverse=True):
        del model.functions[number]


def _check_names(
    graph: onnx.GraphProto, inputs: Sequence[str], outputs: Sequence[str], path: Path
) -> None:
    tensors = tensor_names(graph)
    missing = [f"input {quote(name)}" for name in inputs if name not in tensors]
    missing += [f"tensor {quote(name)}" for name in outputs if name not in tensors]
    if missing:
        raise PackagerError(
            f"{path} lacks the bundle's {', '.join(missing)}\n"
            "  give the model that the bundle was built from"
        )


def _start_at(
    model: onnx.ModelProto, inputs: Mapping[str, np.ndarray], constants: Mapping[str, Any]
) -> None:
    """For a bundle that `--input-names` began inside the model."""
    declared = {value.name for value in model.graph.input}
    infos = {
        name: onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
        )
        for name, array in inputs.items()
        if name not in declared
    }
    if fixed := constants.keys() - declared:
        infos |= {name: info for name, info in inferred_types(model).items() if name in fixed}
    make_inputs(model.graph, infos)


def _cut(graph: onnx.GraphProto, output_names: Sequence[str]) -> None:
    """Keep only what these tensors depend on: the bundle may lack the rest's inputs."""
    producers = {name: i for i, node in enumerate(graph.node) for name in node.output if name}
    needed, pending, kept = set(output_names), list(output_names), set()
    while pending:
        position = producers.get(pending.pop())
        if position is not None and position not in kept:
            kept.add(position)
            reads = list(names_read(graph.node[position]))
            needed.update(reads)
            pending += reads
    for position in reversed(range(len(graph.node))):
        if position not in kept:
            del graph.node[position]
    for position in reversed(range(len(graph.input))):
        if graph.input[position].name not in needed:
            del graph.input[position]
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name not in needed:
            del graph.initializer[position]
    # Declared shapes may be stale, or replaced by --input-shapes. onnxruntime infers its own.
    del graph.value_info[:]
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in output_names)


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the node's inputs, and the names that its subgraphs may take from outside."""
    yield from node.input
    for attribute in node.attribute:
        for subgraph in (attribute.g, *attribute.graphs):
            yield from (value.name for value in subgraph.output)
            for inner in subgraph.node:
                yield from names_read(inner)


def varying_tensors(graph: onnx.GraphProto, inputs: Collection[str]) -> set[str]:
    """Those that depend on the inputs' values. The others are weights and shapes."""
    varying = set(inputs)
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and not varying.isdisjoint(names_read(node)):
            varying.update(name for name in node.output if name)
    return varying


def _open_extents(graph: onnx.GraphProto, names: Collection[str]) -> None:
    for value in graph.input:
        for dim in value.type.tensor_type.shape.dim if value.name in names else ():
            dim.Clear()


def _feed(
    graph: onnx.GraphProto, inputs: Mapping[str, np.ndarray], constants: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """Return a value for each of the graph's inputs, and declare it with that value's shape."""
    feed = {}
    for value in graph.input:
        declared = value.type.tensor_type
        if value.name in inputs:
            feed[value.name] = inputs[value.name]
        elif value.name in constants:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
            array = np.array(constant_numbers(constants[value.name]), dtype)
            # Nested lists end at the first empty axis.
            lost = [] if array.size else [d.dim_value for d in declared.shape.dim][array.ndim :]
            feed[value.name] = array.reshape(*array.shape, *lost) if lost else array
        else:
            continue
        fitted = onnx.helper.make_tensor_type_proto(declared.elem_type, feed[value.name].shape)
        value.type.CopyFrom(fitted)
    return feed
