"""The recurrent operators and the Fourier transforms."""

import numpy as np
import pytest
from support import RUNNABLE_TARGETS, Net, assert_close, check, reference, run
from sweep import SEEDS, Sweep

from packager import PackagerError

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FUNCTIONS = {"RNN": 1, "GRU": 2, "LSTM": 3}


def recurrent_inputs(g, kind, ways, size, steps=5, batch=3):
    rows, depth, state = GATES[kind] * size, g.pick(1, 7, 33), (ways, batch, size)
    inputs = [
        g.floats(steps, batch, depth),
        g.const(g.randn(ways, rows, depth, scale=depth**-0.5)),
        g.const(g.randn(ways, rows, size, scale=size**-0.5)),
        g.const(g.randn(ways, 2 * rows, scale=0.3)),
        g.fed(np.array([steps, 0, *g.between(1, steps, batch - 2)], np.int32)),
        g.floats(*state),
    ]
    return inputs + ([g.floats(*state), g.const(g.randn(ways, 3 * size))] if kind == "LSTM" else [])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", GATES)
def test_recurrent(kind, seed):
    g = Sweep(seed, opset=(22, 7, 14)[seed % 3])
    for number, direction in enumerate(("forward", "reverse", "bidirectional")):
        ways, size = 1 + (direction == "bidirectional"), g.pick(1, 5, 16, 37)
        x, w, r, *optional = recurrent_inputs(g, kind, ways, size)
        attrs = {"hidden_size": size, "direction": direction, "clip": g.pick(None, 0.8)}
        if kind != "RNN":
            attrs["input_forget" if kind == "LSTM" else "linear_before_reset"] = (number + seed) % 2
        given = [name if ways == 2 else g.pick("", name) for name in optional]
        g.case(kind, x, w, r, *given, outputs=3 if kind == "LSTM" else 2, **attrs)
    algorithms = g.verify(levels=(0, 3)).algorithms
    assert (algorithms.count("dense"), algorithms.count("recurrent")) == (3, 3)


def test_activations_take_their_coefficients_in_order():
    g = Sweep()
    for kind, names, alphas, betas in (
        ("LSTM", ["HardSigmoid", "Softsign", "ScaledTanh"], [0.3, 1.2], [0.4, 0.7]),
        ("LSTM", ["Sigmoid", "Elu", "Affine"], [0.9, 0.5], [0.1]),
        ("GRU", ["Sigmoid", "LeakyRelu", "Sigmoid", "ThresholdedRelu"], [0.2, 0.1], None),
        ("RNN", ["Softplus", "Relu"], None, None),
    ):
        ways = len(names) // FUNCTIONS[kind]
        attrs = {"activations": names, "activation_alpha": alphas, "activation_beta": betas}
        attrs["direction"] = "bidirectional" if ways == 2 else "forward"
        g.case(kind, *recurrent_inputs(g, kind, ways, 6), hidden_size=6, **attrs)
    g.verify(folded=False)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-5), ("float16", 1e-2)])
def test_batch_first_layout_and_other_floats(dtype, tolerance):
    """onnxruntime has neither, so it is given the same numbers in float32, time first."""
    g = Sweep()
    inputs = recurrent_inputs(g, "LSTM", 2, 9)
    g.case("LSTM", *inputs, outputs=3, hidden_size=9, direction="bidirectional")
    y, *states = reference(g.whole(), g.feeds).values()
    other = Sweep()
    arrays = [
        g.feeds[name].swapaxes(0, 1) if slot in (0, 5, 6) else {**g.feeds, **g.constants}[name]
        for slot, name in enumerate(inputs)
    ]
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    other.case(
        "LSTM",
        *(other.fed(a.astype(dtype) if a.dtype.kind == "f" else a) for a in arrays),
        outputs=3,
        hidden_size=9,
        direction="bidirectional",
        layout=1,
        expect=[array.astype(dtype) for array in expected],
    )
    other.verify(folded=False, tolerance=tolerance)


def test_one_thread_takes_all_sequences_through_the_weights_together():
    net = Net()
    x, w = net.input("x", net.randn(3, 4, 8)), net.weight(1, 1024, 8)
    model = net.model(net.op("LSTM", x, w, net.weight(1, 1024, 256), hidden_size=256))
    alone = check(model, net.feeds, threads=1, target=RUNNABLE_TARGETS[0])
    (node,) = (node for node in alone.graph["nodes"] if node["algorithm"] == "recurrent")
    tasks = {each["min_threads"]: each["tasks"] for each in node["versions"]}
    assert tasks[1] == 1 < tasks[2]


def test_only_the_last_state_is_asked_for():
    g = Sweep()
    g.op("GRU", *recurrent_inputs(g, "GRU", 1, 4), out=["", "last"], hidden_size=4)
    model = g.model("last")
    assert_close(run(model, g.feeds).outputs["last"], reference(model, g.feeds)["last"])


def test_weights_that_do_not_fit_are_refused():
    g = Sweep()
    g.case("GRU", g.floats(2, 1, 3), g.weight(1, 12, 5), g.weight(1, 12, 4), hidden_size=4)
    with pytest.raises(
        PackagerError, match=r"its W is float32\[1, 12, 5\], not float32\[1, 12, 3\]"
    ):
        run(g.whole(), g.feeds)


def as_complex(x):
    return x[..., 0].astype(np.float64) + (1j * x[..., 1] if x.shape[-1] == 2 else 0)


def as_parts(z, dtype):
    return np.stack([z.real, z.imag] if np.iscomplexobj(z) else [z], -1).astype(dtype)


def add_dft(g, x, length, axis, inverse, onesided):
    transform = [[np.fft.fft, np.fft.rfft], [np.fft.ifft, np.fft.irfft]][inverse][onesided]
    expected = as_parts(transform(as_complex(x), length, axis), x.dtype)
    inputs = (g.fed(x), g.const(length, np.int64) if length else "", g.const(axis, np.int64))
    g.case("DFT", *inputs, inverse=inverse, onesided=onesided, expect=expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_dft(seed):
    g = Sweep(seed)
    for inverse, onesided in ((0, 0), (0, 1), (1, 0), (1, 1)) * 2:
        shape, axis = g.between(2, 5, 3), g.between(0, 2)
        shape[axis] = g.pick(2, 7, 16, 30)
        x = g.randn(*shape, 1 + inverse if onesided else g.between(1, 2))
        add_dft(g, x, g.pick(None, None, 1, 9, 24), axis, inverse, onesided)
    g.verify(tolerance=1e-6)


def test_a_long_dft_in_double_precision():
    g = Sweep()
    add_dft(g, g.rng.standard_normal((1, 3 << 16, 2)), None, 1, 0, 0)
    g.verify(folded=False, tolerance=1e-13)


def test_an_absurd_length_is_refused():
    g = Sweep()
    g.case("DFT", g.floats(1, 4, 2), g.const(2**45, np.int64))
    with pytest.raises(PackagerError, match="the limit on a Fourier transform"):
        run(g.whole(), g.feeds)


def test_the_default_axis_of_opset_17():
    g = Sweep(opset=17)
    g.case("DFT", g.floats(2, 6, 5, 1))
    g.verify(folded=False)


def test_stft():
    g = Sweep()
    for parts, window, length, hop in ((1, g.randn(400), 400, 160), (2, None, 12, 500)):
        x = g.randn(2, 6200, parts)
        frames = np.lib.stride_tricks.sliding_window_view(as_complex(x), length, 1)[:, ::hop]
        spectra = np.fft.fft(frames if window is None else frames * window)
        expected = as_parts(spectra[..., : length // 2 + 1] if parts == 1 else spectra, x.dtype)
        rest = ("", g.const(length, np.int64)) if window is None else (g.fed(window),)
        g.case("STFT", g.fed(x), g.const(hop, np.int64), *rest, onesided=2 - parts, expect=expected)
    g.verify(tolerance=1e-6)
    g.verify_threads_agree()


def test_mel_weights():
    g = Sweep()
    for bands, length, rate, low, high in ((80, 400, 16000, 0, 8000), (13, 511, 22050, 125, 7600)):
        counts = (g.const(bands, np.int64), g.const(length, np.int64), g.fed(rate))
        g.case("MelWeightMatrix", *counts, g.fed(np.float32(low)), g.fed(np.float32(high)))
    g.verify()
