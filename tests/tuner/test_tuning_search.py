"""The search and the checks after it, against a runner whose times follow a formula."""

import math
import random
import statistics
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from support import Net
from tuning_support import (
    identity,
    lines_of,
    one_conv,
    other_points,
    tasks_of,
    three_layers,
    timed,
)

import packager
from packager.tune.cost_models import cost_model_named
from packager.tune.log_file import read_log
from packager.tune.measure.race import race_bundles
from packager.tune.measure.runner import Outcome, Race, RunError
from packager.tune.records import Status
from packager.tune.search import Search

MODEL, _ = three_layers()


def seconds_of(problem, config):
    """The template's estimate, which is wrong in a way that the knobs explain."""
    cycles = config.template(problem.workload, problem.target).cycles(config.schedule)
    distance = sum(abs(math.log(value / 2.2)) for value in vars(config.schedule).values() if value)
    return cycles / 3e9 * math.exp(0.2 * distance)


class Formula:
    cores, machines = 2, 1

    def __init__(self, seconds=seconds_of, in_model=lambda steps: [(1.0, 0.5)] * steps):
        self.seconds, self.in_model = seconds, in_model

    def spend(self, what, deadline):
        pass

    def emit(self, lowered, settings, folder):
        pass

    def measure(self, jobs, deadline):
        for number, job in enumerate(jobs):
            default = self.seconds(job.problem, job.problem.default)
            for config in job.configs:
                self.spend("repeat" if job.is_thorough else "trial", deadline)
                if seconds := self.seconds(job.problem, config):
                    yield number, Outcome(config, seconds=seconds, default_seconds=default)
                else:
                    yield number, Outcome(config, Status.CRASH, error="Illegal instruction")

    def race(self, untuned, tuned, threads, deadline):
        self.spend("race", deadline)
        steps = self.in_model(8)
        return Race(tuple(map(sum, zip(*steps, strict=True))), steps)

    def close(self):
        pass


def tune(log, runner=None, model=MODEL, **options):
    runner = runner or Formula()
    with (
        mock.patch("packager.tuning.local_runner", return_value=runner),
        mock.patch("packager.tuning.emit", runner.emit),
    ):
        return packager.autotune(model, log, **options)


def winners(log):
    tasks = tasks_of(MODEL, records=read_log(log).records)
    return [(task, task.evidence().winner()) for task in tasks]


@pytest.mark.parametrize("trials", [1, 2, 7, 50])
@pytest.mark.parametrize("cost_model", ["xgboost", "random"])
def test_any_budget_is_spent_exactly_on_distinct_schedules(trials, cost_model, tmp_path):
    tune(tmp_path / "a.log", trials=trials, cost_model=cost_model)
    lines = lines_of(tmp_path / "a.log", "search")
    assert len(set(map(identity, lines))) == len(lines) == trials


def test_equal_layers_are_one_task_and_the_budget_follows_the_time(tmp_path):
    net = Net()
    x = net.conv(net.input("x", net.randn(1, 3, 12, 12)), 3, 64, [1, 1])
    for _ in range(3):
        x = net.op("Relu", net.conv(x, 64, 64, [3, 3], pads=[1, 1, 1, 1]))
    model = net.model(net.op("GlobalAveragePool", x))
    light, heavy = tasks_of(model)
    assert (len(light.steps), len(heavy.steps)) == (1, 3)
    tune(tmp_path / "a.log", model=model, trials=80)
    lines = lines_of(tmp_path / "a.log", "search")
    assert Counter(line["workload"] for line in lines)[heavy.key] > 60
    assert {line["algorithm"] for line in lines} >= {"direct", "winograd_f2", "winograd_f4"}


@pytest.mark.parametrize("cost_model", ["xgboost", "random"])
def test_a_small_space_is_exhausted(cost_model, tmp_path):
    model, _ = one_conv(kernel=1, size=2)
    [task] = tasks_of(model)
    tune(tmp_path / "a.log", model=model, trials=10**6, cost_model=cost_model)
    lines = lines_of(tmp_path / "a.log", "search")
    assert len(set(map(identity, lines))) == len(lines) == len(task.space)


def test_a_seed_repeats_a_search(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        tune(tmp_path / name, trials=30, seed=seed)
    assert lines_of(tmp_path / "a") == lines_of(tmp_path / "b") != lines_of(tmp_path / "c")


def test_the_same_command_goes_on_and_then_has_nothing_to_do(tmp_path):
    log = tmp_path / "a.log"
    tune(log, trials=20)
    before = log.read_text()
    tune(log, trials=45)
    after, lines = log.read_text(), lines_of(log, "search")
    assert after.startswith(before)
    assert len(set(map(identity, lines))) == len(lines) == 45
    tune(log, trials=45)
    assert log.read_text() == after
    tune(log, trials=5, threads=1)
    assert len(lines_of(log, "search")) == 50


def test_early_stopping_ends_each_task(tmp_path):
    tune(tmp_path / "a.log", Formula(lambda *_: 1e-3), early_stopping=11)
    counts = Counter(line["workload"] for line in lines_of(tmp_path / "a.log"))
    assert list(counts.values()) == [11] * len(tasks_of(MODEL))


def with_a_poor_default(problem, config):
    return 1e-3 if config == problem.default else random.Random(repr(config)).uniform(5e-4, 2e-3)


class Clocked(Formula):
    """Its work takes so many seconds, on a clock of its own."""

    def __init__(self, **costs):
        super().__init__(with_a_poor_default)
        self.costs, self.now = {"trial": 0.7, "repeat": 0.8, "build": 2, "race": 4} | costs, 0.0

    def spend(self, what, deadline):
        self.now += max(0, min(self.costs[what], deadline.left))
        deadline.check()

    def emit(self, lowered, settings, folder):
        for kernel in range(20):
            settings.progress("compiling", kernel, 20)
            self.now += self.costs["build"] / 20

    def tune(self, log, seconds):
        with mock.patch("time.monotonic", lambda: self.now):
            return tune(log, self, time_budget=seconds, cost_model="random")


@pytest.mark.parametrize(
    ("seconds", "costs"),
    [(60, {}), (100, {"repeat": 3}), (100, {"build": 12}), (400, {"trial": 4, "repeat": 5})],
    ids=str,
)
def test_a_time_budget_is_used_and_kept_with_every_check(seconds, costs, tmp_path, caplog):
    runner = Clocked(**costs)
    assert "whole model: " in runner.tune(tmp_path / "a.log", seconds)
    assert 0.9 * seconds <= runner.now <= 1.1 * seconds
    assert len(lines_of(tmp_path / "a.log", "search")) * runner.costs["trial"] >= seconds / 2
    assert lines_of(tmp_path / "a.log", "model")
    assert "ran out" not in caplog.text


@pytest.mark.parametrize(
    ("costs", "undone"),
    [
        ({"trial": 1000}, "the first trial"),
        ({"repeat": 1000}, "all winners were measured again"),
        ({"build": 20}, "the winners were tried in the whole model"),
        ({"race": 1000}, "the winners were tried in the whole model"),
    ],
    ids=str,
)
def test_what_does_not_fit_a_time_budget_is_left_for_another_run(costs, undone, tmp_path, caplog):
    log, runner = tmp_path / "a.log", Clocked(**costs)
    runner.tune(log, 30)
    assert runner.now <= 33
    assert f"the time budget ran out before {undone}" in caplog.text
    assert {line["status"] for line in lines_of(log)} <= {"ok"}
    Clocked().tune(log, 60)
    assert lines_of(log, "model")


def test_a_race_takes_fewer_turns_when_time_is_short(tmp_path):
    packager.build(one_conv(kernel=1)[0], tmp_path)
    clock = SimpleNamespace(now=0.0)

    def profile(model, inputs):
        clock.now += 0.01
        return [0.01]

    with (
        mock.patch("time.monotonic", lambda: clock.now),
        mock.patch("packager.tune.measure.race.profile", profile),
    ):
        for seconds in (2, 0.4):
            clock.now = 0.0
            assert race_bundles(tmp_path, tmp_path, 1, seconds=seconds).whole == (0.01, 0.01)
            assert seconds / 2 < clock.now <= seconds


def test_progress_names_the_task_the_speeds_the_time_left_and_the_trials(tmp_path):
    calls = []
    tune(tmp_path / "a.log", trials=6, progress=lambda *call: calls.append(call))
    trials = [call for call in calls if call[0].startswith("task ")]
    assert [call[1:] for call in trials] == [(done, 6) for done in range(1, 7)]
    assert all("GFLOP/s, best" in stage and " left" in stage for stage, _, _ in trials)


def test_a_task_whose_candidates_all_fail_keeps_its_default_and_says_why(tmp_path):
    runner = Formula(lambda problem, config: 1e-3 * (config == problem.default))
    table = tune(tmp_path / "a.log", runner, trials=12)
    assert "default: every other candidate failed (crash: Illegal instruction)" in table
    for task, winner in winners(tmp_path / "a.log"):
        assert winner is None or winner.candidate == task.space.candidates[task.default]


def _crash(_):
    raise RunError(Status.CRASH, "Bus error")


@pytest.mark.parametrize(
    ("in_model", "is_kept"),
    [
        (lambda steps: [(1.0, 0.9)] * steps, True),
        (lambda steps: [(1.0, 1.1)] * steps, False),
        (lambda steps: [(1.0, 0.9)] * (steps - 1) + [(1.0, 3.0)], False),  # at a neighbour's cost
        (_crash, False),
    ],
)
def test_a_winner_is_kept_only_if_it_wins_in_the_whole_model(in_model, is_kept, tmp_path):
    tune(tmp_path / "a.log", Formula(in_model=in_model), trials=60)
    assert lines_of(tmp_path / "a.log", "confirm")
    changed = [
        winner.candidate != task.space.candidates[task.default]
        for task, winner in winners(tmp_path / "a.log")
        if winner
    ]
    assert any(changed) == is_kept


def ratios_of(task):
    seconds = np.array([seconds_of(task.problem, task.config(p)) for p in range(len(task.space))])
    return seconds / seconds[task.default]


@pytest.mark.parametrize("cost_model", ["xgboost", "random"])
def test_the_search_needs_far_fewer_trials_than_sampling(cost_model):
    [task] = tasks_of(one_conv(channels=64, size=28)[0], target="x86-64-v3")
    ratios = ratios_of(task)
    good = np.sort(ratios)[2]

    def trials(seed):
        rng = np.random.default_rng(seed)
        search = Search([task], cost_model_named(cost_model)([task], rng), rng)
        while search.best_ratio(task) > good * 1.001:
            for point in search.propose(8)[1]:
                search.observe(task, timed(task, point, ratios[point]))
        return search.trials

    by_sampling = len(ratios) * (1 - 0.5 ** (1 / 3))  # the median, for three good schedules
    seeds = range(21 if cost_model == "random" else 5)  # unguided, its luck varies far more
    assert statistics.median(map(trials, seeds)) < by_sampling / 2


def test_the_cost_model_learns_from_another_layers_records():
    [known], [new] = (tasks_of(one_conv(channels=c, size=14)[0]) for c in (32, 48))
    rng = np.random.default_rng(0)
    model, points = cost_model_named("xgboost")([new], rng), range(0, len(new.space), 3)
    truth = np.minimum(np.log(ratios_of(new)[points]), math.log(2.5))
    cold = np.abs(model.predict(new, points) - truth).mean()
    ratios = ratios_of(known)
    for point in other_points(known)[::5]:
        model.learn(timed(known, point, ratios[point]))
    assert np.abs(model.predict(new, points) - truth).mean() < cold / 2


def test_neighbours_connect_the_whole_space():
    space = tasks_of(one_conv()[0])[0].space
    reached, frontier = set(), {0}
    while frontier:
        reached |= frontier
        frontier = {other for point in frontier for other in space.neighbours(point)} - reached
    assert len(reached) > 0.95 * len(space)


@pytest.mark.parametrize(
    "options",
    [
        {"trials": 0},
        {"trials": "10"},
        {"time_budget": math.nan},
        {"early_stopping": -1},
        {"seed": -1},
        {"threads": 5000},
        {"cost_model": "ridge"},
    ],
    ids=str,
)
def test_a_bad_keyword_is_refused(options, tmp_path):
    with pytest.raises(packager.PackagerError, match=repr(*options.values())):
        packager.autotune(MODEL, tmp_path / "a.log", **options)
    assert not (tmp_path / "a.log").exists()


def test_a_file_that_is_not_our_log_is_left_alone(tmp_path):
    for content in ("precious\n", '{"i": [], "r": [], "v": 0.1}\n'):
        (tmp_path / "a.log").write_text(content)
        with pytest.raises(packager.PackagerError, match=r"is not a tuning log|is a TVM log"):
            tune(tmp_path / "a.log", trials=1)
        assert (tmp_path / "a.log").read_text() == content


def test_a_model_without_templates_has_nothing_to_tune(tmp_path):
    assert tune(tmp_path / "a.log", opt_level=0).startswith("nothing to tune")
