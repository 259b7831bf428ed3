"""Gives each of the model's inputs a fixed shape, or a fixed value."""

from __future__ import annotations

import itertools
import math
import shlex
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeGuard

import numpy as np
import onnx
from numpy.typing import ArrayLike

from packager.errors import PackagerError, escape, quote
from packager.import_.bodies import weights_of
from packager.import_.refusals import OpenShape, Refused, listed
from packager.import_.tensors import check_size, element_type
from packager.ir.dtype import DType
from packager.ir.graph import TensorType, Value
from packager.ir.limits import PORT, SHAPES, TABLE

Shape: TypeAlias = tuple[int | str, ...]
UNNAMED = "?"


@dataclass(frozen=True)
class Bindings:
    """What the user fixed, by the flags of the same names."""

    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    dim: Mapping[str, int] = field(default_factory=dict)
    const: Mapping[str, ArrayLike] = field(default_factory=dict)
    output_names: Sequence[str] = ()
    input_names: Sequence[str] = ()


def each_combination(dim: Mapping[str, int | Sequence[int]]) -> list[dict[str, int]]:
    """A size for every dimension, in all ways. The last dimension changes fastest."""
    choices = []
    for name, given in dim.items():
        is_list = isinstance(given, list | tuple | range) or np.ndim(given) > 0
        each: Any = given if is_list else [given]
        SHAPES.check(len(sizes := list(each[: SHAPES.most + 1])), "--dim gives {} sizes or more")
        if not sizes or not all(map(is_size, sizes)):
            raise PackagerError(
                f"--dim gives {name!r} the size {given!r}\n  give a whole number, or a list of them"
            )
        choices.append(dict.fromkeys(map(int, sizes)))
    SHAPES.check(math.prod(map(len, choices)), "--dim gives {} combinations of sizes")
    return [dict(zip(dim, sizes, strict=True)) for sizes in itertools.product(*choices)]


def declared_shape(info: onnx.ValueInfoProto) -> Shape | None:
    """An open dimension is its name, or UNNAMED. None if not even the rank is declared."""
    tensor = info.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param or UNNAMED
        for dim in tensor.shape.dim
    )


def dimension_names(shapes: Sequence[Shape | None]) -> list[str]:
    found = (d for shape in shapes for d in shape or () if isinstance(d, str) and d != UNNAMED)
    return list(dict.fromkeys(found))


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a run must be given. Old exporters list the weights among them."""
    weights = weights_of(graph)
    return [info for info in graph.input if info.name not in weights]


def bind_inputs(graph: onnx.GraphProto, bindings: Bindings) -> dict[str, Value | Refused]:
    """The inputs by name. `--const` can also replace a weight that is listed among them."""
    fed = {info.name for info in fed_inputs(graph)}
    infos = [info for info in graph.input if info.name in fed or info.name in bindings.const]
    names = [info.name for info in infos]
    declared = {info.name: declared_shape(info) for info in infos}
    bindings = _with_named_shapes(bindings, [name for name in names if name in fed])
    _refuse_unknown("--input-shapes", "input", bindings.input_shapes, names)
    _refuse_unknown("--const", "input", bindings.const, names)
    _refuse_unknown("--dim", "open dimension", bindings.dim, dimension_names([*declared.values()]))
    shapes = _shapes(declared, bindings)
    is_fixed = {name: _is_fixed(shape) for name, shape in shapes.items()}
    unfixed = Refused(None if all(is_fixed.values()) else _open_shapes(shapes))
    inputs: dict[str, Value | Refused] = {}
    for info in infos:
        name, shape = info.name, shapes[info.name]
        try:
            dtype = _input_type(info)
        except PackagerError as error:
            inputs[name] = Refused(str(error))
            continue
        if not is_fixed[name]:
            inputs[name] = unfixed
            continue
        type_ = TensorType(dtype, tuple(map(int, shape or ())))
        check_size(type_, f"input {name!r}")
        PORT.check(type_.nbytes, f"input {name!r} is {type_}, which takes {{}}")
        is_const = name in bindings.const
        inputs[name] = Value(name, type_, _constant(name, type_, bindings) if is_const else None)
    return inputs


def _with_named_shapes(bindings: Bindings, names: Sequence[str]) -> Bindings:
    """The command line passes a shape that came without a name under an empty one."""
    if "" not in bindings.input_shapes:
        return bindings
    if len(names) != 1 or len(bindings.input_shapes) != 1:
        raise PackagerError(
            "a shape without a name must be the only shape, for a model with one input\n"
            f"  write NAME:SHAPE; the inputs are {listed(names)}"
        )
    return replace(bindings, input_shapes={names[0]: bindings.input_shapes[""]})


def _refuse_unknown(flag: str, what: str, given: Collection[str], known: list[str]) -> None:
    for name in given:
        if name not in known:
            raise PackagerError(
                f"{flag} names {name!r}, but the model has no such {what}\n"
                f"  it has: {listed(known)}"
            )


def _input_type(info: onnx.ValueInfoProto) -> DType:
    if not info.type.HasField("tensor_type"):
        kind = (info.type.WhichOneof("value") or "no_type").replace("_", " ")
        raise PackagerError(
            f"input {info.name!r} is declared with {kind}, and a bundle takes only tensors\n"
            "  export the model with tensors as its inputs"
        )
    return element_type(info.type.tensor_type.elem_type, f"input {info.name!r}")


def _is_fixed(shape: Shape | None) -> bool:
    return shape is not None and not any(isinstance(d, str) for d in shape)


def is_size(value: object) -> TypeGuard[int]:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and int(value) >= 0


def _text(shape: Sequence[object]) -> str:
    return escape(f"[{', '.join(map(str, shape))}]")


def _shapes(declared: Mapping[str, Shape | None], bindings: Bindings) -> dict[str, Shape | None]:
    shapes = {name: _filled(shape, bindings.dim) for name, shape in declared.items()}
    given = {name: _given_shape(name, s, shapes[name]) for name, s in bindings.input_shapes.items()}
    for name, value in bindings.const.items():
        own, shape = _array(name, value).shape, shapes[name]
        if name not in given and not _is_fixed(shape) and _fits(own, shape):
            given[name] = own
    # A dimension that one input's shape fixes is fixed in the others that name it.
    implied = defaultdict(set)
    for name, sizes in given.items():
        for dimension, size in zip(shapes[name] or (), sizes, strict=False):
            if isinstance(dimension, str) and dimension != UNNAMED:
                implied[dimension].add(size)
    agreed = {dimension: min(sizes) for dimension, sizes in implied.items() if len(sizes) == 1}
    return {name: given.get(name, _filled(shape, agreed)) for name, shape in shapes.items()}


def _filled(shape: Shape | None, sizes: Mapping[str, int]) -> Shape | None:
    return shape and tuple(int(sizes[d]) if isinstance(d, str) and d in sizes else d for d in shape)


def _fits(sizes: Sequence[int], shape: Shape | None) -> bool:
    return shape is None or (
        len(sizes) == len(shape)
        and all(isinstance(d, str) or d == size for d, size in zip(shape, sizes, strict=True))
    )


def _given_shape(name: str, sizes: Sequence[int], shape: Shape | None) -> tuple[int, ...]:
    if not isinstance(sizes, Collection) or not all(map(is_size, sizes)):
        raise PackagerError(
            f"--input-shapes gives {name!r} the shape {sizes!r}\n  give a list of whole numbers"
        )
    if not _fits(sizes, shape):
        fix = "only open dimensions can be chosen: for others, export the model again"
        for seen, taken, order in (("NHWC", "NCHW", (0, 3, 1, 2)), ("NCHW", "NHWC", (0, 2, 3, 1))):
            if len(sizes) == 4 and _fits(permuted := [list(sizes)[axis] for axis in order], shape):
                fix = f"it looks like {seen}, and the model takes {taken}: give {_text(permuted)}"
                break
        raise PackagerError(
            f"--input-shapes gives {name!r} the shape {_text(sizes)}, "
            f"but it is {_text(shape or ())}\n  {fix}"
        )
    return tuple(map(int, sizes))


def _array(name: str, value: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" and array.dtype != DType.BFLOAT16.numpy:
        raise PackagerError(
            f"--const gives {name!r} the value {value!r}\n  give a number, or an array of numbers"
        )
    return array


def _constant(name: str, type_: TensorType, bindings: Bindings) -> np.ndarray:
    given = _array(name, bindings.const[name])
    with np.errstate(all="ignore"):
        data = given.astype(type_.dtype.numpy)
        is_kept = np.isfinite(data) == np.isfinite(given) if type_.dtype.is_float else data == given
    if not np.all(is_kept):
        raise PackagerError(
            f"--const gives {name!r} the value {given[~is_kept].flat[0]}, "
            f"which {type_.dtype} cannot hold\n  give a value of the input's type"
        )
    if data.size == 1:
        TABLE.check(type_.size, f"--const fills {name!r}, which has {{}} elements")
        return np.broadcast_to(data.reshape(()), type_.shape)
    if data.shape not in (type_.shape, (math.prod(type_.shape),)):
        raise PackagerError(
            f"--const gives {name!r} the shape {_text(data.shape)}, but it is {type_}\n"
            "  give all its elements, or one number to fill it with"
        )
    return data.reshape(type_.shape)


def _open_shapes(shapes: Mapping[str, Shape | None]) -> OpenShape:
    """Names the inputs that are left open, and the flags that would fix them all."""
    lines, by_shape = [], []
    named: list[str] = []
    for name, shape in shapes.items():
        own = dimension_names([shape])
        if shape is None:
            lines.append(f"input {quote(name)} has no declared shape")
            by_shape.append(f"{name}:[...]")
        elif UNNAMED in shape or not set(own) <= set(named):
            lines.append(f"input {quote(name)} has a dimension that is not fixed: {_text(shape)}")
            if UNNAMED in shape:
                example = ",".join("1" if isinstance(d, str) else str(d) for d in shape)
                by_shape.append(f"{name}:[{example}]")
            else:
                named += own
    flags = [f"--dim {shlex.quote(f'{d}=1')}" for d in dict.fromkeys(named)]
    flags += [f"--input-shapes {shlex.quote(' '.join(by_shape))}"] if by_shape else []
    return OpenShape("\n  ".join([*lines, f"fix it with {escape(' '.join(flags))}"]))
