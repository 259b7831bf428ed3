"""NonMaxSuppression: the best box that is left, compared with a vector of kept ones at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import TensorType
from packager.kernel import expr as e
from packager.kernel.access import guard
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.kernel.lanes import any_lane
from packager.kernel.memory import View
from packager.topi.arguments import sole_element
from packager.topi.heap import Entry, Heap, ranks_before
from packager.topi.registry import Kind, operator
from packager.topi.routine import Write, assign, each_true, positions, put, read, tasks
from packager.topi.tensor import Routine, Tensor, compute, require, require_equal, require_one_of

KEPT_BOXES, SELECTED_INDICES = "KeptBoxes", "SelectedIndices"


class _Box(NamedTuple):
    top: Expr
    left: Expr
    bottom: Expr
    right: Expr
    area: Expr

    @staticmethod
    def of(a: Expr, b: Expr, c: Expr, d: Expr, *, is_centred: bool) -> _Box:
        if is_centred:
            top, left, bottom, right = b - d * 0.5, a - c * 0.5, b + d * 0.5, a + c * 0.5
        else:  # any two opposite corners
            top, left = e.minimum(a, c), e.minimum(b, d)
            bottom, right = e.maximum(a, c), e.maximum(b, d)
        return _Box(top, left, bottom, right, (bottom - top) * (right - left))

    def overlaps(self, other: _Box, threshold: Expr) -> Expr:
        height = e.minimum(self.bottom, other.bottom) - e.maximum(self.top, other.top)
        width = e.minimum(self.right, other.right) - e.maximum(self.left, other.left)
        shared = height * width
        exceeds = shared / (self.area + other.area - shared) > threshold
        return (height > 0) & (width > 0) & exceeds


def _is_suppressed(k: Kernel, box: _Box, kept: View, count: Expr, threshold: Expr) -> Expr:
    result = k.local(e.const(False, DType.BOOL))
    with k.loop((count + k.lanes - 1) // k.lanes) as number, k.when(~k.get(result)):
        first = number * k.lanes
        others = _Box(*(k.load(kept.buffer, kept.offset((n, first)), k.lanes) for n in range(5)))
        k.set(result, any_lane(box.overlaps(others, threshold) & (e.iota(k.lanes) < count - first)))
    return k.get(result)


@operator(KEPT_BOXES, kind=Kind.OPAQUE)
def kept_boxes(
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor,
    iou_threshold: Tensor,
    score_threshold: Tensor | None = None,
    *,
    room: int,
    center_point_box: int = 0,
) -> Routine:
    """For each image and class, the numbers of up to `room` boxes, best first, and then -1."""
    misfit = f"the boxes {boxes.type} do not fit the scores {scores.type}"
    require(scores.rank == 3, misfit)
    batch, classes, length = scores.shape
    require_equal(boxes.shape, (batch, length, 4), misfit)
    require_one_of("center_point_box", center_point_box, (0, 1))
    wanted, overlap = sole_element(limit, "limit"), sole_element(iou_threshold, "iou_threshold")
    least = score_threshold and sole_element(score_threshold, "score_threshold")

    def candidates(heap: Heap, image: Expr, label: Expr) -> Expr:
        k = heap.k
        count = k.local(e.index(0))

        def passes(i: Expr) -> Expr:
            return e.const(True, DType.BOOL) if least is None else scores[image, label, i] > least

        for i, is_true in each_true(k, length, passes):
            slot = k.get(count)
            heap[slot] = Entry(read(k, scores[image, label, i]), i)
            k.set(count, slot + e.cast(is_true, DType.INDEX))
        total = k.get(count)
        heap.build(total, heap.__getitem__)
        return total

    def write_class(heap: Heap, kept: View, output: View, image: Expr, label: Expr) -> None:
        k = heap.k
        assign(k, output, [room], lambda i: Write((image, label, i), e.index(-1)))
        most = read(k, e.cast(e.minimum(wanted, e.const(room, wanted.dtype)), DType.INDEX))
        total, found = candidates(heap, image, label), k.local(e.index(0))
        with k.loop(total) as step, k.when((count := k.get(found)) < most):
            source = heap[0].source
            heap.drop_root(total - 1 - step)
            numbers = (read(k, boxes[image, source, n]) for n in range(4))
            box = _Box.of(*numbers, is_centred=bool(center_point_box))
            with k.when(~_is_suppressed(k, box, kept, count, read(k, overlap))):
                for n, number in enumerate(box):
                    k.store(kept.buffer, kept.offset((n, count)), number)
                put(k, output, (image, label, count), source)
                k.set(found, count + 1)

    def write(k: Kernel, outputs: Sequence[View]) -> None:
        dtype = scores.dtype.arithmetic
        heap = Heap.of(k, length, dtype, lambda a, b: ranks_before(b, a, largest=True))
        kept = k.scratch([5, sizes.upper(room) + k.lanes], dtype)
        for box in tasks(k, (batch, classes), 16 * scores.size):
            for i in positions(k, box.shape):
                write_class(heap, kept, outputs[0], *box.at(i))

    return Routine((TensorType(DType.INT64, (batch, classes, room)),), write)


@operator(SELECTED_INDICES, kind=Kind.MOVEMENT)
def selected_indices(kept: Tensor, places: Tensor) -> Tensor:
    """A row of image, class and box for each of the flat positions in `kept`."""

    def element(row: Expr, column: Expr) -> Expr:
        image, label, slot = e.unravel(e.cast(places[row], DType.INDEX), kept.shape)
        number = e.cast(e.select(e.equal(column, 0), image, label), DType.INT64)
        return guard(column < 2, number, kept[image, label, slot])

    return compute((places.shape[0], 3), DType.INT64, element)
