"""GridSample, DeformConv and the pools over regions."""

import itertools
import math

import numpy as np
import pytest
from guarded import Guarded
from ranged_cases import opened
from support import Net, assert_close, reference, run, slow_unless
from sweep import SEEDS, Sweep

PADDINGS = ("zeros", "border", "reflection")
WILD = np.array([np.nan, np.inf, -np.inf, 3e38, -3e38, 2**31, -(2**31), 2**63, 1e10], np.float32)


@pytest.mark.parametrize("seed", SEEDS)
def test_grid_sample(seed):
    g = Sweep(seed)
    for mode, padding in itertools.product(("nearest", "linear", "cubic"), PADDINGS):
        rank = 2 if mode == "cubic" else g.between(2, 3)
        x = g.floats(2, 3, *g.between(2, 7, rank))
        grid = g.floats(2, *g.between(1, 3, rank - 1), g.pick(5, 19), rank, scale=1.5)
        attrs = {"mode": mode, "padding_mode": padding, "align_corners": g.between(0, 1)}
        g.case("GridSample", x, grid, **attrs)
    g.verify()


@pytest.mark.parametrize("seed", SEEDS)
def test_grid_sample_of_many_channels(seed):
    g = Sweep(seed)
    for number, mode in enumerate(("nearest", "linear", "cubic")):
        rank = 2 if mode == "cubic" else g.between(2, 3)
        x = g.floats(2, g.pick(4, 19, 32), *g.between(2, 5, rank))
        grid = g.floats(2, *g.between(1, 3, rank - 1), g.pick(5, 19), rank, scale=1.5)
        attrs = {"padding_mode": PADDINGS[(number + seed) % 3], "align_corners": g.between(0, 1)}
        g.case("GridSample", x, grid, mode=mode, **attrs)
    assert g.verify(levels=(3,), folded=False).algorithms.count("sampling") == 3


def test_a_nan_at_the_edge_stays_out_of_the_padding():
    g = Sweep()
    x, grid = g.randn(1, 8, 4, 4), g.rng.uniform(-2, 2, (1, 9, 9, 2)).astype(np.float32)
    x[:, :, 0, 0] = np.nan
    g.case("GridSample", g.fed(x), g.fed(grid))
    assert "sampling" in g.verify(levels=(3,), folded=False).algorithms


def test_grid_sample_in_other_ranks_and_types():
    g = Sweep()
    line, at = g.randn(7).astype(np.float64), g.rng.uniform(-1.3, 1.3, 20)
    attrs = {"padding_mode": "border", "align_corners": 1}
    for x in (line, (line * 50).astype(np.int16)):
        expected = np.interp(at, np.linspace(-1, 1, 7), x).astype(x.dtype)
        inputs = map(g.fed, (x[None, None], at[None, :, None]))
        g.case("GridSample", *inputs, expect=expected[None, None], **attrs)
    # At the voxels' own centres, every mode gives the voxels.
    volume = g.randn(1, 2, 3, 4, 5)
    centres = np.stack(np.meshgrid(*(np.linspace(-1, 1, n) for n in (3, 4, 5)), indexing="ij"), -1)
    grid = g.fed(centres[None, ..., ::-1].astype(np.float32))
    g.case("GridSample", g.fed(volume), grid, mode="cubic", expect=volume, **attrs)
    g.case("GridSample", g.fed(volume > 0), grid, mode="nearest", expect=volume > 0, **attrs)
    g.verify()


@pytest.mark.parametrize("channels", [2, slow_unless(False, 5)])
def test_wild_coordinates_stay_inside_the_image(channels):
    g = Sweep()
    grid = g.fed(np.array(list(itertools.product(WILD, WILD)))[None, None])
    ones = g.fed(np.ones((1, channels, 3, 4), np.float32))
    modes = list(itertools.product(("nearest", "linear", "cubic"), PADDINGS))
    for mode, padding in modes:
        g.case("GridSample", ones, grid, mode=mode, padding_mode=padding)
    outputs = run(g.whole(), g.feeds).outputs.values()
    has_nan = np.isnan(g.feeds[grid]).any(axis=-1)[0, 0]
    for (_, padding), y in zip(modes, outputs, strict=True):
        wanted = float(padding != "zeros")
        assert np.all(np.isnan(y) | np.isclose(y, wanted))
        assert padding == "reflection" or not np.isnan(y[..., ~has_nan]).any()


@pytest.mark.parametrize("seed", SEEDS)
def test_deform_conv(seed):
    g = Sweep(seed)
    for group, offset_group, channels in ((1, 1, 19), (2, 3, 30), (3, 2, 6)):
        kernel, strides, dilations = (g.between(1, n, 2) for n in (3, 2, 2))
        pads, extents = g.between(0, 2, 4), g.between(6, 9, 2)
        padded = np.add(extents, pads[:2]) + pads[2:]
        steps = (padded - np.subtract(kernel, 1) * dilations - 1) // strides + 1
        taps = offset_group * math.prod(kernel)
        x, w = g.floats(2, channels, *extents), g.weight(6, channels // group, *kernel)
        offset, mask = g.floats(2, 2 * taps, *steps, scale=2), g.floats(2, taps, *steps)
        attrs = {"strides": strides, "dilations": dilations, "pads": pads, "group": group}
        optional = (g.pick("", g.floats(6)), g.pick("", mask))
        g.case("DeformConv", x, w, offset, *optional, offset_group=offset_group, **attrs)
    result = g.verify(levels=(0, 3))
    assert result.algorithms_with("Conv") == {"pointwise", "grouped"}
    assert result.algorithms.count("sampling") == 2


def test_a_deep_deform_conv_is_a_matmul():
    g = Sweep()
    x, offset = g.floats(2, 120, 5, 4), g.floats(2, 36, 5, 4, scale=2)
    operands = x, g.weight(20, 120, 3, 3), offset, g.const(g.randn(20))
    g.case("DeformConv", *operands, pads=[1] * 4, offset_group=2)
    assert ["MatMul", "Add"] in g.verify(levels=[3], folded=False).kernels


@pytest.mark.slow
@pytest.mark.parametrize("target", ["host", "aarch64"])
def test_a_ranged_deform_conv_takes_templates(target):
    net, channels = Net(), {"x": 12, "offset": 36, "mask": 18}
    x, offset, mask = (net.input(name, net.randn(1, n, 5, 5)) for name, n in channels.items())
    operands = x, net.weight(10, 12, 3, 3), offset, net.weight(10), mask
    model = net.model(net.op("DeformConv", *operands, pads=[1] * 4, offset_group=2), opset=22)
    opened(model, dict.fromkeys(channels, ("batch", None, "height", "width")))
    guarded = Guarded(model, target, dim={"batch": "1..2", "height": "1..20", "width": "1..20"})
    assert {"sampling", "pointwise"} <= guarded.algorithms
    for batch, *image in ((1, 1, 1), (2, 7, 20), (1, 20, 3)):
        feeds = {name: net.randn(batch, n, *image) for name, n in channels.items()}
        for name, expected in reference(model, feeds).items():
            assert_close(guarded.run(feeds, at_end=True)[name], expected)


def test_deform_conv_with_whole_offsets_is_a_shifted_conv():
    g = Sweep()
    x, w = g.randn(1, 2, 4, 5, 6), g.randn(3, 2, 2, 1, 2)
    offset = np.zeros((1, 4, 3, 3, 5, 5), np.float32)
    offset[:, :, 1] = 1
    shifted = np.pad(x[:, :, :, 1:], [(0, 0)] * 3 + [(0, 1), (0, 0)])
    deformed = g.op("DeformConv", g.fed(x), g.const(w), g.fed(offset.reshape(1, 12, 3, 5, 5)))
    plain = g.op("Conv", g.fed(shifted), g.const(w))
    assert_close(*run(g.model(deformed, plain, opset=22), g.feeds).outputs.values())


def boxes(g, count):
    """Some reach far beyond the image."""
    corners = g.rng.uniform(-8, 12, (count, 2)) * g.rng.choice([1, 1, 1, 9], (count, 1))
    sizes = g.rng.uniform(0, 14, (count, 2)) * g.rng.choice([0.1, 1, 1, 15], (count, 1))
    return np.hstack([corners, corners + sizes]).astype(np.float32)


@pytest.mark.parametrize("seed", SEEDS)
def test_region_pools(seed):
    g = Sweep(seed, opset=16)
    x, images = g.floats(2, 19, 9, 11), g.rng.integers(0, 2, 24)
    for mode, ratio in itertools.product(("avg", "max"), (0, 2)):
        attrs = {
            "mode": mode,
            "sampling_ratio": ratio,
            "spatial_scale": g.pick(1.0, 0.5),
            "output_height": g.between(1, 3),
            "output_width": g.between(1, 3),
            "coordinate_transformation_mode": g.pick("half_pixel", "output_half_pixel"),
        }
        g.case("RoiAlign", x, g.fed(boxes(g, 24)), g.fed(images), **attrs)
    rois = np.column_stack([images, boxes(g, 24)]).astype(np.float32)
    g.case("MaxRoiPool", x, g.fed(rois), pooled_shape=[2, 3], spatial_scale=0.75)
    g.verify()


def test_roi_align_has_no_half_pixel_shift_before_opset_16():
    g = Sweep(opset=10)
    g.case("RoiAlign", g.floats(1, 2, 9, 9), g.fed(boxes(g, 5)), g.fed([0] * 5), output_width=3)
    g.verify(folded=False)


def test_wild_regions_end_and_stay_inside_the_image():
    g = Sweep()
    corners = np.array(list(itertools.product([*WILD, 1], repeat=2)), np.float32).repeat(2, axis=1)
    x, images = g.fed(np.ones((1, 2, 5, 6), np.float32)), np.zeros(len(corners), np.int64)
    for mode in ("avg", "max"):
        g.case("RoiAlign", x, g.fed(corners), g.fed(images), mode=mode, output_height=2)
    rois = np.column_stack([images, corners]).astype(np.float32)
    g.case("MaxRoiPool", x, g.fed(rois), pooled_shape=[2, 2])
    for y in run(g.whole(), g.feeds).outputs.values():
        assert np.all(np.isnan(y) | ((y >= 0) & (y <= 1.001)))
