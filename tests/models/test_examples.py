"""The programs in examples/ and benchmarks/."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from paths import ROOT
from PIL import Image
from support import Net, reference
from tokenizers import Tokenizer

import packager
from packager.commands.checking.reference import import_onnxruntime
from packager.target import resolve_target

DIGITS = ROOT / "examples" / "digits"
MODEL, IMAGES = DIGITS / "digits.onnx", DIGITS / "held_out.csv"


def run(*command, cwd=ROOT, **options):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("digits")
    packager.build(MODEL, path)
    return path


@pytest.fixture(scope="module")
def score():
    """What onnxruntime makes of the held-out images, as the programs print it."""
    session = import_onnxruntime().InferenceSession(str(MODEL))
    rows = np.loadtxt(IMAGES, np.float32, delimiter=",")
    correct = sum(
        session.run(None, {"image": row[:-1].reshape(1, 1, 8, 8)})[0].argmax() == row[-1]
        for row in rows
    )
    assert correct / len(rows) > 0.98
    return f"accuracy {correct / len(rows):.1%} ({correct} of {len(rows)}), mean latency"


def test_the_model_is_a_small_cnn():
    assert MODEL.stat().st_size < 1e6
    operators = {node.op_type for node in onnx.load(MODEL).graph.node}
    assert {"Conv", "BatchNormalization", "MaxPool", "Gemm"} <= operators


def test_digits_from_python(bundle, score):
    assert score in run(sys.executable, DIGITS / "classify.py", bundle, IMAGES)


def test_digits_from_c(bundle, score, tmp_path):
    program = tmp_path / "classify"
    triple = resolve_target("host").link_triple
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", triple, "-O2"]
    strict = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    library = [f"-I{bundle}", f"-L{bundle}", "-ldigits", f"-Wl,-rpath,{bundle}"]
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(tmp_path))
    run(*compiler, *strict, DIGITS / "classify.c", "-o", program, *library, env=os.environ | caches)
    assert score in run(program, IMAGES)

    (tmp_path / "cut.csv").write_text(IMAGES.read_text()[:200])
    result = subprocess.run([program, tmp_path / "cut.csv"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert "line 2" in result.stderr


@pytest.mark.slow
def test_make_demo_in_a_fresh_copy(score, tmp_path):
    copy = tmp_path / "a copy"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
    out = run("make", "demo", f"PYTHON={sys.executable}", cwd=copy)
    assert f"Python: {score}" in out
    assert f"C: {score}" in out

    out = run("make", "demo", f"MODEL={shutil.copy(MODEL, tmp_path / 'my model.onnx')}", cwd=copy)
    assert "matches onnxruntime" in out
    assert "median" in out


def test_images_are_cropped_normalised_and_ranked(tmp_path):
    """A model whose logits are the mean of each colour shows what the program fed it."""
    net = Net()
    image = net.input("image", net.randn(1, 3, 224, 224))
    packager.build(net.model(net.op("ReduceMean", image, axes=[2, 3], keepdims=0)), tmp_path)
    (tmp_path / "labels.txt").write_text("red\ngreen\nblue\n")
    photograph = Image.new("RGBA", (900, 300), "red")
    photograph.paste((51, 204, 102), (300, 0, 600, 300))
    photograph.save(tmp_path / "wide.png")

    program = ROOT / "examples/image_classification/classify.py"
    out = run(sys.executable, program, tmp_path, tmp_path / "labels.txt", tmp_path / "wide.png")
    odds = np.exp([(0.8 - 0.456) / 0.224, (0.4 - 0.406) / 0.225, (0.2 - 0.485) / 0.229])
    ranking = zip(odds / odds.sum(), ("green", "blue", "red"), strict=True)
    assert out.split()[-6:] == [word for share, name in ranking for word in (f"{share:.1%}", name)]


@pytest.mark.slow
def test_sentence_embedding(tmp_path):
    """Downloads the model. The reference runs each piece of text alone, with no padding."""
    example = ROOT / "examples/sentence_embedding"
    run(sys.executable, example / "download.py", cwd=tmp_path)
    model, vocabulary = tmp_path / "minilm.onnx", tmp_path / "tokenizer.json"
    packager.build(model, tmp_path / "out", dim={"batch_size": "1..2", "sequence_length": "1..48"})
    sentences = ("A kitten is napping.", "Interest rates rose again. " * 12, "The cat sleeps.")
    out = run(sys.executable, example / "embed.py", tmp_path / "out", vocabulary, *sentences)

    tokenizer = Tokenizer.from_file(str(vocabulary)).compile()
    vectors = []
    for sentence in sentences:
        first, *words, last = tokenizer.encode(sentence, padding=None, truncation=None).ids
        total = 0
        for start in range(0, len(words), 46):
            ids = np.int64([[first, *words[start : start + 46], last]])
            feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
            total += reference(model, feeds)["last_hidden_state"][0].sum(axis=0)
        vectors.append(total / np.linalg.norm(total))
    cosines, ranked = zip(*(line.split(maxsplit=1) for line in out.splitlines()), strict=True)
    assert ranked == (sentences[2], f"{sentences[1][:70]}...")
    np.testing.assert_allclose(np.float32(cosines), vectors[:0:-1] @ vectors[0], atol=1e-3)


@pytest.mark.slow
def test_the_speed_benchmark_keeps_single_operators_out_of_the_mean(tmp_path):
    for name in ("digits", "single_conv"):
        shutil.copy(MODEL, tmp_path / f"{name}.onnx")
    options = ["digits", "single_conv", "--threads", "2", "--rounds", "1", "--peers", "onnxruntime"]
    out = run(sys.executable, "-m", "benchmarks.speed", tmp_path, *options)
    table = re.search(r"\| \*\*Models.*\n\| digits .*\n\| single_conv .*", out)[0]
    mean, network, _ = ([cell.strip(" *") for cell in row.split("|")] for row in table.split("\n"))
    assert mean[4] == network[4]
    assert float(network[6]) < 1e-4


@pytest.mark.slow
def test_the_benchmark_of_overheads():
    out = run(sys.executable, "-m", "benchmarks.overheads", MODEL)
    assert re.search(r"\| numpy \| \d+\.\d \|(.|\n)*\| digits \| 0 \| \d", out)


def test_the_accuracy_check():
    out = run(sys.executable, "-m", "benchmarks.accuracy", DIGITS, "digits", "-O", "0,3")
    assert re.findall(r"digits (-O\d): error .*, ok", out) == ["-O0", "-O3"]
