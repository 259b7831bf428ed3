"""Every command on bundles with state."""

import json

import numpy as np
import onnx
import pytest
from command_line import cli, refusal, succeeds
from onnx import numpy_helper
from onnxruntime.quantization import quantize_dynamic
from stateful_models import (
    CACHE,
    DIM,
    STREAM,
    audio_feeds,
    decoder,
    expected_runs,
    streaming,
    token_feeds,
    tokens,
)
from support import assert_close, slow_unless

import packager
from packager.runtime.manifest import read_manifest
from packager.runtime.ranges import Ranges
from packager.support.history import earlier_sizes
from packager.tune.measure.race import race_bundles

ELSEWHERE = [slow_unless(True, ()), slow_unless(False, ("--runner", "env"))]


def built(folder, model, **options):
    onnx.save(model, folder / "model.onnx")
    packager.build(folder / "model.onnx", folder / "out", **options)
    return folder / "model.onnx", folder / "out"


def saved(folder, feeds):
    for number, feed in enumerate(feeds):
        np.savez(folder / f"{number}.npz", **feed)
    return [word for n in range(len(feeds)) for word in ("--inputs", folder / f"{n}.npz")]


def mismatch(*arguments):
    outcome = cli("verify", *arguments)
    assert outcome.status == 1
    return outcome.err


def as_json(*arguments):
    return json.loads(succeeds(*arguments, "--json").out)


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return built(
        tmp_path_factory.mktemp("chat"), decoder(), state=CACHE, dim=DIM, last_row="logits"
    )


@pytest.fixture
def quick_bench(monkeypatch):
    for name in ("WARM_UP_SECONDS", "SECONDS", "PROBE_SECONDS"):
        monkeypatch.setattr(f"packager.commands.bench.{name}", 0.01)


def test_the_tuner_races_whole_models_on_a_filled_state(chat):
    race = race_bundles(chat[1], chat[1], threads=1, seconds=0)
    assert len(race.steps) == len(read_manifest(chat[1])["nodes"])


def test_a_state_is_filled_by_prompts_and_then_tokens(chat):
    ranges = Ranges.of(read_manifest(chat[1]))
    runs, sizes = earlier_sizes(ranges, {"new": 2, "past": 22}, ["past"])
    assert [(run["past"], run["new"]) for run in runs] == [
        (0, 12),
        (12, 7),
        *((n, 1) for n in (19, 20, 21)),
    ]
    assert sizes == {"new": 2, "past": 22}


@pytest.mark.parametrize("where", ELSEWHERE)
def test_run_takes_the_feed_of_a_first_run(chat, tmp_path, where):
    (feed,) = token_feeds(tokens(5), [5])
    empty = {"past_key_values.0.key": np.zeros((1, 2, 0, 8), np.float32)}
    succeeds(
        "run", chat[1], *saved(tmp_path, [feed | empty]), "--outputs", tmp_path / "y.npy", *where
    )
    assert_close(np.load(tmp_path / "y.npy"), expected_runs(decoder(), [feed])[0]["logits"][:, -1:])


def test_run_refuses_what_the_state_cannot_be(chat, tmp_path):
    first, second = token_feeds(tokens(5), [4, 1])
    full = {"past_key_values.0.key": np.ones((1, 2, 4, 8), np.float32)}
    assert "a state that the bundle keeps" in refusal(
        "run", chat[1], *saved(tmp_path, [first | full])
    )
    later = "run", chat[1], *saved(tmp_path, [second])
    assert '"past" is 0 in the state' in refusal(*later)
    assert as_json(*later, "--dim", "past=4")["dim"]["past"] == 4
    assert "capacity is 24" in refusal("run", chat[1], "--dim", "past=24 new=1")


@pytest.mark.parametrize("where", ELSEWHERE)
def test_bench_times_a_prompt_and_a_token_and_never_overflows(chat, quick_bench, where):
    results = as_json("bench", chat[1], *where)["variants"]
    assert [(each["dim"]["past"], each["dim"]["new"]) for each in results] == [(6, 4), (6, 1)]
    full = as_json("bench", chat[1], "--dim", "past=23 new=1", "--profile", *where)
    assert full["dim"]["past"] == 23 and full["runs"] >= 5 and full["kernels"]


@pytest.mark.parametrize("where", ELSEWHERE)
def test_verify_tries_prompts_tokens_and_a_full_cache(chat, where):
    tried = {
        (x["dim"]["past"], x["dim"]["new"]) for x in as_json("verify", *chat, *where)["outputs"]
    }
    assert {(0, 1), (0, 12), (6, 4), (12, 12), (23, 1)} <= tried


def test_verify_goes_on_from_one_file_to_the_next_where_it_can(chat, tmp_path):
    feeds = [*token_feeds(tokens(7), [5, 1, 1]), *token_feeds(tokens(4, seed=1), [3, 1])]
    report = as_json("verify", *chat, *saved(tmp_path, feeds))
    tried = [(each["dim"]["past"], each["dim"]["new"]) for each in report["outputs"]]
    assert tried == [(0, 5), (5, 1), (6, 1), (0, 3), (3, 1)]


@pytest.mark.slow
def test_verify_finds_a_fault_that_only_the_next_run_shows(tmp_path):
    model, bundle = built(tmp_path, streaming(), state=STREAM, dim={"batch": 1, "frames": 4})
    succeeds("verify", model, bundle)
    other = streaming()
    (cut,) = (node for node in other.graph.node if node.op_type == "Slice")
    for tensor in other.graph.initializer:
        if tensor.name in cut.input[1:3]:
            start_or_end = np.int64([-3 if tensor.name == cut.input[1] else -1])
            tensor.CopyFrom(numpy_helper.from_array(start_or_end, tensor.name))
    onnx.save(other, model)
    assert "the first layer that diverges" in mismatch(model, bundle)
    files = saved(tmp_path, audio_feeds([4, 4]))
    succeeds("verify", model, bundle, *files[:2])
    assert "1.npz" in mismatch(model, bundle, *files)


def test_verify_names_the_layer_that_diverges(chat, tmp_path):
    other = decoder()
    (relu,) = (node for node in other.graph.node if node.op_type == "Relu")
    relu.op_type = "Abs"
    onnx.save(other, tmp_path / "other.onnx")
    message = mismatch(tmp_path / "other.onnx", chat[1], "--dim", "past=5 new=1")
    assert "past=5" in message and "Abs" in message.partition("diverges is")[2]


def test_inspect_lists_the_state(chat, tmp_path):
    text = succeeds("inspect", chat[1], "--html", tmp_path / "page.html").out
    assert "for each handle when it holds 24" in text
    assert "[1, 2, past, 8]  from present.0.key, appended in place" in text
    assert "They took" in (tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_a_length_that_no_runs_add_up_to_is_refused(tmp_path):
    _, bundle = built(tmp_path, decoder(), state=CACHE, dim=DIM | {"new": 4})
    assert "such as past=4" in refusal("run", bundle, "--dim", "past=5")
    assert as_json("run", bundle)["dim"]["past"] == 4


@pytest.mark.slow
def test_a_sliding_window_is_verified(tmp_path):
    files = built(tmp_path, decoder(window=6), state=CACHE, dim=DIM | {"past": "0..6"})
    assert max(each["dim"]["past"] for each in as_json("verify", *files)["outputs"]) == 6


@pytest.mark.slow
def test_a_quantised_decoder_is_judged_by_a_float_model_with_its_own_state(tmp_path):
    onnx.save(decoder(layers=2), tmp_path / "float.onnx")
    quantize_dynamic(tmp_path / "float.onnx", tmp_path / "int8.onnx", reduce_range=True)
    files = built(
        tmp_path, onnx.load(tmp_path / "int8.onnx"), state=CACHE, dim=DIM, last_row="logits"
    )
    succeeds("verify", *files)
    other = onnx.load(files[0])
    next(node for node in other.graph.node if node.op_type == "Relu").op_type = "Abs"
    onnx.save(other, files[0])
    assert "more than rounding" in mismatch(*files, "--dim", "past=9 new=1")


@pytest.mark.slow
def test_a_tuning_log_serves_the_build_with_the_same_flags(chat, tmp_path):
    flags = "--state", "past_key_values.*=present.*", "--last-row", "logits"
    flags += ("--dim", "batch=1 new=1..12 past=0..24")
    log = tmp_path / "model.log"
    succeeds(
        "tune",
        chat[0],
        "-o",
        log,
        *flags,
        "--trials",
        "2",
        "--cost-model",
        "random",
        "--threads",
        1,
    )
    succeeds("build", chat[0], "-o", tmp_path / "out", *flags, "--tuning-log", log, "--strict-log")
    succeeds("verify", chat[0], tmp_path / "out", "--dim", "past=9")
