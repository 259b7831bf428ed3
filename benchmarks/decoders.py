"""The engines that generate text, each at its best and behind one interface."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx

import packager
from benchmarks.cases import Case
from packager.commands.checking.reference import import_onnxruntime

# Takes tokens and the number of earlier ones, of which 0 starts afresh. Gives the last logits.
Decoder: TypeAlias = Callable[[np.ndarray, int], np.ndarray]


def _feed(case: Case, ids: np.ndarray, past: int) -> dict[str, np.ndarray]:
    end = past + len(ids)
    usual = {
        "input_ids": ids[None],
        "attention_mask": np.ones((1, end), np.int64),
        "position_ids": np.arange(past, end)[None],
    }
    return {name: usual[name] for name in case.feeds[0] if name not in case.state}


def bundle_decoder(case: Case, bundle: Path, threads: int, stack: ExitStack) -> Decoder:
    model = stack.enter_context(packager.load(bundle, threads=threads))

    def step(ids: np.ndarray, past: int) -> np.ndarray:
        if not past:
            model.reset()
        return np.asarray(model.run(_feed(case, ids, past))["logits"][0, -1])

    return step


def with_byte_activations(path: Path) -> onnx.ModelProto:
    """`accuracy_level=4` lets an engine round the activations of 4-bit weights to 8 bits."""
    model = onnx.load(path)
    for node in model.graph.node:
        if node.op_type == "MatMulNBits":
            others = [each for each in node.attribute if each.name != "accuracy_level"]
            del node.attribute[:]
            node.attribute.extend([*others, onnx.helper.make_attribute("accuracy_level", 4)])
    return model


def onnxruntime_decoder(case: Case, path: Path, threads: int) -> Decoder:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    model = with_byte_activations(path).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    empty = {name: case.feeds[0][name] for name in case.state}
    cache: Mapping[str, np.ndarray] = empty

    def step(ids: np.ndarray, past: int) -> np.ndarray:
        nonlocal cache
        feed = {**_feed(case, ids, past), **(cache if past else empty)}
        logits, *present = session.run(["logits", *case.state.values()], feed)
        cache = dict(zip(case.state, present, strict=True))
        return np.asarray(logits[0, -1])

    return step


def llama_decoder(path: Path, threads: int, capacity: int, *, flash: bool) -> Decoder:
    import llama_cpp

    model: Any = llama_cpp.Llama(
        str(path),
        n_ctx=capacity,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=flash,
        verbose=False,
    )

    def step(ids: np.ndarray, past: int) -> np.ndarray:
        if not past:
            model.reset()
        model.eval(ids.tolist())
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return np.ctypeslib.as_array(logits, (model.n_vocab(),)).copy()

    return step
