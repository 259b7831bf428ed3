"""Every template with ranged sizes and any schedule, between guard pages, against onnxruntime."""

import random

import pytest
from guarded import Guarded
from ranged_cases import Layer, sizes_to_try
from support import RUNNABLE_TARGETS, assert_close, reference, slow_unless

from packager.topi.selection import TEMPLATES, Choice, candidates

TARGETS = (*RUNNABLE_TARGETS[::-1], "aarch64", "armv7")


@pytest.mark.parametrize("algorithm", TEMPLATES)
@pytest.mark.parametrize("seed", [slow_unless(seed == 0, seed) for seed in range(10)])
def test_one_kernel_serves_every_size(seed, algorithm):
    layer, rng = Layer(algorithm, seed), random.Random(seed)

    def choose(call, target):
        for template in candidates(call.workload, target):
            if template.algorithm == algorithm:
                return Choice(call.workload, template, rng.choice(list(template.space())))
        return Choice(call.workload)

    guarded = Guarded(layer.model, TARGETS[seed % len(TARGETS)], choose=choose, dim=layer.dim)
    (choice,) = (each for each in guarded.choices.values() if each.algorithm == algorithm)
    assert choice.workload.is_ranged
    for sizes in sizes_to_try(guarded.lowered.graph.dimensions, rng, count=34 if seed else 14):
        feeds = layer.feeds(sizes)
        try:
            outputs = guarded.run(feeds, at_end=rng.random() < 0.7)
            for name, expected in reference(layer.model, feeds).items():
                assert_close(outputs[name], expected)
        except Exception as failure:
            failure.add_note(f"{sizes} {choice.knobs} {choice.workload.stages}")
            raise
