"""The operators that have templates in plain float64 numpy, to judge the kernels by."""

import itertools

import numpy as np


def _taps(padded, kernel, strides, dilations, extents):
    """Each tap of the kernel, and the elements that it meets."""
    for tap in itertools.product(*map(range, kernel)):
        axes = zip(tap, strides, dilations, extents, strict=True)
        yield tap, padded[..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, s, d, n in axes)]


def _pad(x, before, after, fill):
    return np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)], constant_values=fill)


def _room(x, kernel, dilations, pads):
    """How far the window can move along each axis."""
    margins = np.reshape(pads, (2, -1)).sum(axis=0)
    return np.add(x.shape[2:], margins) - (np.subtract(kernel, 1) * dilations + 1)


def conv(x, w, *, strides, dilations, pads, group=1):
    batch, filters, kernel = len(x), len(w), w.shape[2:]
    extents = _room(x, kernel, dilations, pads) // strides + 1
    padded = _pad(x.astype(np.float64), *np.reshape(pads, (2, -1)), fill=0)
    total = np.zeros((batch, group, filters // group, extents.prod()))
    for tap, met in _taps(padded, kernel, strides, dilations, extents):
        matrices = w[..., *tap].astype(np.float64).reshape(group, filters // group, -1)
        total += matrices @ met.reshape(batch, group, w.shape[1], -1)
    return total.reshape(batch, filters, *extents)


def pool(kind, x, *, kernel_shape, strides, dilations, pads, ceil_mode, count_include_pad=0):
    before, after = np.reshape(pads, (2, -1))
    room = _room(x, kernel_shape, dilations, pads)
    extents = (-(-room // strides) if ceil_mode else room // strides) + 1
    extents -= (extents - 1) * strides >= before + x.shape[2:]

    def windows(array, padding, overhang):
        padded = _pad(_pad(array, before, after, padding), 0 * before, strides, overhang)
        return np.stack([m for _, m in _taps(padded, kernel_shape, strides, dilations, extents)])

    x = x.astype(np.float64)
    if kind == "MaxPool":
        return windows(x, -np.inf, -np.inf).max(axis=0)
    counted = windows(np.ones_like(x), count_include_pad, count_include_pad * (max(dilations) > 1))
    return windows(x, 0, 0).sum(axis=0) / counted.sum(axis=0)


def sample(x, coordinates, padding="zeros"):
    """Interpolates x linearly at `coordinates`, [batch, *points, axis], given in pixels."""
    last = np.subtract(x.shape[2:], 1)
    at = np.clip(coordinates, 0, last) if padding == "border" else coordinates
    images, total = np.arange(len(x)).reshape(-1, *[1] * (at.ndim - 2)), 0
    for corner in itertools.product((0, 1), repeat=len(last)):
        pixel = np.floor(at).astype(int) + corner
        weight = (1 - np.abs(at - pixel)).prod(-1) * ((pixel >= 0) & (pixel <= last)).all(-1)
        position = np.moveaxis(np.clip(pixel, 0, last), -1, 0)
        total = total + np.moveaxis(x, 1, -1)[images, *position] * weight[..., None]
    return np.moveaxis(total, -1, 1)


def recurrent(kind, x, w, r, b, linear_before_reset=0):
    """One direction of an RNN, a GRU or an LSTM, from zero states."""

    def sigmoid(a):
        return 0.5 + 0.5 * np.tanh(a / 2)

    size = r.shape[1]
    (input_bias, state_bias), gates = np.split(b, 2), len(r) // size
    hidden = cell = np.zeros((x.shape[1], size))
    steps = []
    for row in x:
        given = np.stack(np.split(row @ w.T + input_bias, gates, 1))
        recalled = np.stack(np.split(hidden @ r.T + state_bias, gates, 1))
        sums = given + recalled
        if kind == "LSTM":
            cell = sigmoid(sums[2]) * cell + sigmoid(sums[0]) * np.tanh(sums[3])
            hidden = sigmoid(sums[1]) * np.tanh(cell)
        elif kind == "GRU":
            kept, reset = sigmoid(sums[:2])
            of_reset = (reset * hidden) @ r[-size:].T + state_bias[-size:]
            new = np.tanh(given[2] + (reset * recalled[2] if linear_before_reset else of_reset))
            hidden = (1 - kept) * new + kept * hidden
        else:
            hidden = np.tanh(sums[0])
        steps.append(hidden)
    return np.stack(steps)
