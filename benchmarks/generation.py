"""Decoders with a KV cache against onnxruntime and llama.cpp: the prompt, then each token.

python -m benchmarks.generation CASES_DIR [NAME ...] [--threads 2]
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path

import numpy as np

import packager
from benchmarks import decoders
from benchmarks.cases import Case
from benchmarks.decoders import Decoder
from benchmarks.peers import REFERENCE
from benchmarks.race import UNTUNED, distance
from benchmarks.tables import ABSENT, joined, markdown, setting
from benchmarks.turns import take_turns, wait_until_idle
from packager.commands.console import flags
from packager.commands.console.exits import exit_status
from packager.commands.console.terminal import plural, report
from packager.emit.link import link_program
from packager.runtime.manifest import read_manifest
from packager.target import resolve_target

_TOKENS = 24
_LAST_ROW, _MEMORY = "last row", "memory"
_LLAMAS = {"llama.cpp": False, "llama.cpp, flash": True}
_MAX_DISTANCE, _MAX_RATIO = 1e-3, 1.25  # from the float model; over onnxruntime's own
_TURN_SECONDS = 0.3
_SPEED = (
    "model",
    "prompt tokens",
    "prompt / token (ms)",
    "over onnxruntime",
    "over llama.cpp",
    "share of bandwidth",
)
_FACTS = ("model", "build (s)", "params / file", "distance", "onnxruntime's", "same tokens")

_Seconds = tuple[float, float]  # for the prompt, and for a token


@dataclass(frozen=True)
class _Text:
    """A prompt, and how the float model goes on. Every engine is fed these tokens."""

    prompt: np.ndarray
    answer: np.ndarray
    logits: Sequence[np.ndarray]

    @staticmethod
    def greedy(decoder: Decoder, prompt: np.ndarray) -> _Text:
        logits = [decoder(prompt, 0).copy()]
        for past in range(len(prompt), len(prompt) + _TOKENS):
            logits.append(decoder(logits[-1].argmax(0, keepdims=True), past))
        return _Text(prompt, np.argmax(logits[:-1], 1), logits)

    def steps(self) -> list[tuple[np.ndarray, int]]:
        pasts = enumerate(self.answer, len(self.prompt))
        return [(self.prompt, 0), *((token[None], past) for past, token in pasts)]


def _take_turn(decoder: Decoder, text: _Text) -> _Seconds:
    def seconds(ids: np.ndarray, past: int) -> float:
        start = time.perf_counter()
        decoder(ids, past)
        return time.perf_counter() - start

    wait_until_idle()
    decoder(text.prompt[:1], 0)  # wakes the threads
    prompts: list[float] = []
    while sum(prompts) < _TURN_SECONDS:
        prompts.append(seconds(text.prompt, 0))
    tokens = [seconds(*step) for step in text.steps()[1:]]
    return statistics.median(prompts), statistics.median(tokens)


def _speedups(rounds: Mapping[str, Sequence[_Seconds]], ours: str, *peers: str) -> list[float]:
    """For the prompt and for a token, each over the peer that is fastest at it."""
    ratios = [np.median(np.divide(rounds[peer], rounds[ours]), 0) for peer in peers]
    return list(np.min(ratios, 0))


def _token_bytes(bundle: Path, cached: int) -> float:
    """The weights that a token reads, and its cache."""
    manifest = read_manifest(bundle)
    shares = (cached / each["max_shape"][each["axis"]] for each in manifest["states"])
    weights = sum(node["weight_bytes"] for node in manifest["nodes"])
    return float(weights + manifest["state_bytes"] * statistics.mean(shares))


def _start_reader(options: argparse.Namespace) -> subprocess.Popen[str]:
    program, source = (
        options.work / "bandwidth",
        Path(__file__).with_name("bandwidth.c").read_text(),
    )
    program.write_bytes(link_program(source, resolve_target("host").link_triple))
    program.chmod(0o755)
    command = [str(program), str(options.threads)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _reading_turn(reader: subprocess.Popen[str], size: float) -> _Seconds:
    """For an engine that did nothing but read so many bytes."""
    assert reader.stdin and reader.stdout
    wait_until_idle()
    print(file=reader.stdin, flush=True)
    seconds = size / float(reader.stdout.readline())
    return seconds, seconds


def _accuracy(name: str, engines: Mapping[str, Decoder], texts: Sequence[_Text]) -> list[str]:
    """A wrong result is not worth timing."""
    exact = [row for text in texts for row in text.logits]
    logits = {
        engine: [decoder(*step).copy() for text in texts for step in text.steps()]
        for engine, decoder in engines.items()
    }
    distances = {engine: distance(rows, exact) for engine, rows in logits.items()}
    report(name, ", ".join(f"{engine} {each:.1e}" for engine, each in distances.items()))
    ours, theirs = max(distances[UNTUNED], distances[_LAST_ROW]), distances[REFERENCE.name]
    if not ours <= max(_MAX_DISTANCE, _MAX_RATIO * theirs):
        raise packager.PackagerError(f"{name} is too far from the float model\n  verify it")
    same = np.argmax(logits[UNTUNED], 1) == np.argmax(exact, 1)
    return [f"{ours:.1e}", f"{theirs:.1e}", f"{same.sum()} of {same.size}"]


def _measure(
    name: str, options: argparse.Namespace, stack: ExitStack
) -> tuple[list[float], list[list[str]], list[str]]:
    """The speed-ups over onnxruntime, the model's rows of speeds, and its row of other facts."""
    case, threads = Case.of(options.folder / name), options.threads
    bundles = {UNTUNED: options.work / name, _LAST_ROW: options.work / f"{name}_last_row"}
    dim = {key: n if isinstance(n, int) else f"{n[0]}..{n[1]}" for key, n in case.dims.items()}
    build = partial(packager.build, case.model, dim=dim, state=case.state)
    start = time.perf_counter()
    is_new = build(bundles[UNTUNED])
    built = f"{time.perf_counter() - start:.0f}" if is_new else ABSENT
    build(bundles[_LAST_ROW], last_row=["logits"])

    exact = decoders.onnxruntime_decoder(case, case.original, threads)
    texts = [_Text.greedy(exact, feed["input_ids"][0]) for feed in case.feeds]
    engines = {key: decoders.bundle_decoder(case, b, threads, stack) for key, b in bundles.items()}
    engines[REFERENCE.name] = decoders.onnxruntime_decoder(case, case.model, threads)
    if (gguf := case.model.with_suffix(".gguf")).is_file():
        capacity = max(len(text.prompt) for text in texts) + _TOKENS
        for key, flash in _LLAMAS.items():
            engines[key] = decoders.llama_decoder(gguf, threads, capacity, flash=flash)
    stored = read_manifest(bundles[UNTUNED])["params_bytes"] / case.model.stat().st_size
    facts = [name, built, f"{stored:.2f}", *_accuracy(name, engines, texts)]

    reader = stack.enter_context(_start_reader(options))
    speedups, rows = [], []
    for text in texts:
        turns = {key: partial(_take_turn, decoder, text) for key, decoder in engines.items()}
        read = _token_bytes(bundles[UNTUNED], len(text.prompt) + _TOKENS // 2)
        turns[_MEMORY] = partial(_reading_turn, reader, read)
        rounds = take_turns(turns, options.rounds)
        medians = {key: np.median(each, 0) for key, each in rounds.items()}
        times = {key: joined(f"{s * 1e3:.1f}" for s in each) for key, each in medians.items()}
        every = ", ".join(f"{key} {each}" for key, each in times.items())
        report(
            f"{name} {len(text.prompt)}", f"{every} ms; {read / medians[_MEMORY][1] / 1e9:.0f} GB/s"
        )
        speedups += _speedups(rounds, UNTUNED, REFERENCE.name)
        llama = _speedups(rounds, _LAST_ROW, *_LLAMAS) if gguf.is_file() else []
        ratios = (joined(f"{n:.2f}" for n in each) or ABSENT for each in (speedups[-2:], llama))
        share = f"{_speedups(rounds, UNTUNED, _MEMORY)[1]:.0%}"
        rows.append([name, str(len(text.prompt)), times[UNTUNED], *ratios, share])
    return speedups, rows, facts


def main() -> None:
    parser = argparse.ArgumentParser(description="Time decoders with a KV cache.")
    parser.add_argument("folder", type=Path, metavar="CASES_DIR")
    parser.add_argument("names", nargs="+", metavar="NAME")
    parser.add_argument("--work", type=Path, default="build/generation", metavar="DIR")
    parser.add_argument("--threads", type=flags.count, default=2, help="default: 2")
    parser.add_argument("--rounds", type=flags.count, default=5, help="default: 5")
    options = parser.parse_intermixed_args()
    results = []
    for name in options.names:
        with ExitStack() as stack:
            results.append(_measure(name, options, stack))
    speedups = [ratio for ratios, _, _ in results for ratio in ratios]
    versions = setting("host", [REFERENCE])
    if "llama_cpp" in sys.modules:
        versions += f"; llama-cpp-python {metadata.version('llama-cpp-python')}"
    print(
        f"{versions}. Medians of {plural(options.rounds, 'interleaved round')} on "
        f"{plural(options.threads, 'thread')}.",
        markdown(_SPEED, [row for _, rows, _ in results for row in rows]),
        f"Over onnxruntime: **{statistics.geometric_mean(speedups):.2f}** by geometric mean, "
        f"and at least {min(speedups):.2f}.",
        markdown(_FACTS, [facts for _, _, facts in results]),
        sep="\n\n",
    )


if __name__ == "__main__":
    sys.exit(exit_status(main))
