"""Any `--target` string is refused clearly, or names a machine that can be built for."""

import re
from dataclasses import replace

import pytest
from mutations import assert_clear, damaged_bytes, runs
from support import assert_close, reference
from test_targets import TVM_STRINGS
from tuning_support import one_conv

import packager
from packager.target import resolve_target, resolve_variants
from packager.target.catalog import BOARDS, CPUS, FEATURES, IDLE_FEATURES, LEVELS
from packager.target.gpus import GPU_NAMES

NAMES = [*LEVELS, *CPUS, *BOARDS, *GPU_NAMES]
ALL_FEATURES = sorted({f for table in (FEATURES, IDLE_FEATURES) for v in table.values() for f in v})
SEEDS = [*TVM_STRINGS, *TVM_STRINGS, *LEVELS, "host", "x86-64", "llvm", "llvm -mcpu=native"]
_PARTS = re.compile("([ =,+])")
WORDS = sorted(
    {word for seed in SEEDS for word in _PARTS.split(seed)} | {"'", '""', "-", "\t", "\n"}
)


def fuzzed_target(rng):
    text = rng.choice(rng.choice((SEEDS, SEEDS, NAMES)))
    for _ in range(rng.randint(1, 3)):
        parts = _PARTS.split(text)
        feature = rng.choice(rng.choice((ALL_FEATURES, list(FEATURES["x86_64"]))))
        match rng.randrange(6):
            case 0:
                text = damaged_bytes(rng, text.encode(errors="replace"))[:300].decode("latin-1")
            case 1:
                parts[rng.randrange(len(parts))] = rng.choice(rng.choice((WORDS, NAMES)))
                text = "".join(parts)
            case 2:
                text += f" {rng.choice(rng.choice(list(TVM_STRINGS)).split())}"
            case _ if text.startswith("llvm"):
                text += f" -mattr={rng.choice('+-')}{feature}"
            case _:
                text += f"+{rng.choice(('', '-'))}{feature}"
    return text


@runs(quick=1500, long=100_000)
def test_fuzzed_it_is_refused_or_resolves_to_what_its_name_does(rng, count):
    accepted = 0
    for _ in range(count):
        text, libc = fuzzed_target(rng), rng.choice((None, None, None, "musl"))
        host = fuzzed_target(rng) if rng.random() < 0.1 else None
        try:
            targets = resolve_variants(text, libc, host=host)
        except packager.PackagerError as error:
            assert_clear(str(error))
            continue
        accepted += 1
        for target in targets:
            beside = target.host and target.host.name
            [again] = resolve_variants(target.name, target.libc, host=beside)
            # `host` also knows the sizes of this machine's caches.
            assert replace(again, l1_bytes=target.l1_bytes, l2_bytes=target.l2_bytes) == target, (
                text
            )
    assert 0.05 < accepted / count < 0.9


@pytest.mark.slow
@runs(quick=5, long=60)
def test_fuzzed_what_is_accepted_builds(tmp_path, rng, count):
    model, feeds = one_conv(channels=4, size=5)
    [(name, expected)], seen = reference(model, feeds).items(), set()
    while len(seen) < count:
        try:
            target = resolve_target(text := fuzzed_target(rng))
        except packager.PackagerError:
            continue
        if target.name not in seen and target.name not in NAMES:
            seen.add(target.name)
            packager.build(model, tmp_path, target=text)
            host = resolve_target("host")
            if target.link_triple == host.link_triple and {*target.features} <= {*host.features}:
                assert_close(packager.load(tmp_path).run(feeds)[name], expected)


@pytest.mark.parametrize("options", [{"target": 64}, {"target": "cuda", "target_host": b"x86-64"}])
def test_a_target_that_is_no_string_is_refused(tmp_path, options):
    with pytest.raises(packager.PackagerError, match="a target is a string"):
        packager.build("model.onnx", tmp_path, **options)
