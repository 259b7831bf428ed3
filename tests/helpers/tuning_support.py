"""Small models, their tasks, and logs with made-up times."""

import json
import sys
from functools import cache

from support import Net

from packager.pipeline import LoweringOptions, device_of, lower
from packager.target import resolve_target
from packager.tune.measure.runner import Outcome
from packager.tune.records import TrialStage, to_line
from packager.tune.tasks import find_tasks

COMMAND = [sys.executable, "-m", "packager"]
PADDED = {"pads": [1, 1, 1, 1]}
# Lines of TVM's logs.
ANSOR = '{"i": [["[\\"3f\\"]", "llvm"], [[], [["SP", 2, 0]]]], "r": [[0.1], 0], "v": "v0.6"}\n'
META_SCHEDULE = (
    '[0,[[[["GetBlock",[],["conv","main"],["b0"]]],[[3,[2,4]]]],[1e+10],{"kind":"llvm"},'
    '[["TENSOR","float32",[1,16]]]]]\n'
)
META_WORKLOAD = '["10293847561029384756","ugEAAAAAAAB7CiAgInJvb3QiOiAxLCAK"]\n'


def one_conv(channels=16, kernel=3, size=8, seed=0):
    """A model and its inputs."""
    net = Net(seed)
    x = net.input("x", net.randn(1, channels, size, size))
    y = net.op("Relu", net.conv(x, channels, 24, [kernel] * 2, pads=[kernel // 2] * 4))
    return net.model(y), net.feeds


def three_layers():
    """Two tasks: a heavy one that is called twice, and a light one."""
    net = Net()
    x = net.input("x", net.randn(1, 32, 10, 10))
    for _ in range(2):
        x = net.op("Relu", net.conv(x, 32, 32, [3, 3], **PADDED))
    y = net.op("GlobalAveragePool", net.conv(x, 32, 8, [1, 1]))
    return net.model(y), net.feeds


def tasks_of(model, opt_level=3, target="host", threads=2, records=(), precision="fp32"):
    machine = resolve_target(target, precision=precision)
    lowered = lower(model, LoweringOptions(opt_level=opt_level, device=device_of(machine)))
    return find_tasks(lowered.calls, machine, threads, records)


def timed(task, point, ratio, stage=TrialStage.SEARCH):
    """A record in which a point takes `ratio` of the default's time."""
    outcome = Outcome(task.config(point), seconds=1e-3 * ratio, default_seconds=1e-3)
    return task.record(stage, outcome)


def other_points(task, algorithm=None):
    return [
        point
        for point, candidate in enumerate(task.space.candidates)
        if point != task.default and algorithm in (None, candidate.algorithm)
    ]


def write_log(path, records):
    path.write_text("".join(map(to_line, records)))
    return path


def lines_of(path, stage=None):
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    return [line for line in lines if stage in (None, line["stage"])]


def identity(line):
    return line["workload"], line["algorithm"], tuple(line["schedule"].items())


def tuned_nodes(graph):
    nodes = [node for node in graph["nodes"] if node["schedule_source"] == "tuned"]
    return [(node["algorithm"], node["schedule"]) for node in nodes]


def as_node(record):
    return record.candidate.algorithm, dict(record.candidate.knobs)


CONV, CONV_FEEDS = one_conv()


@cache
def conv_task():
    return tasks_of(CONV)[0]


def winning_record():
    return timed(conv_task(), other_points(conv_task())[0], 0.5)


def good_lines():
    """The winner's line, after that of a slower candidate."""
    return to_line(timed(conv_task(), other_points(conv_task())[1], 0.9)) + to_line(
        winning_record()
    )


def edited_line(**changes):
    return json.dumps(json.loads(to_line(winning_record())) | changes) + "\n"
