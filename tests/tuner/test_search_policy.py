"""The search, on a made-up kernel whose times are a formula."""

import math
import random
import statistics

import pytest
from msgspec.structs import replace
from tuning_helpers import distance_step, trials_in

import tuner
from schedules import Machine, Program, learned
from schedules.learned import Term
from schedules.task import ConfigError
from tuner.log.history import History
from tuner.search import boosting
from tuner.search.allocation import Strategy
from tuner.search.evolution import KernelSearch
from tuner.search.learned_model import CostModel
from tuner.search.train_model import logged_groups
from tuner.workers import timing


class Valley:
    """The estimate knows about knob a; that b and c matter too must be learned."""

    summary = "valley 64x64"

    def __init__(self, width=12):
        self.width = width

    def rivals(self):
        return []

    def default(self):
        return dict.fromkeys("abcd", 0)

    def sample(self, rng):
        return {knob: rng.randrange(self.width) for knob in "abcd"}

    def mutate(self, config, rng):
        return config | {rng.choice("abcd"): rng.randrange(self.width)}

    def predicted(self, config):
        if config.keys() != set("abcd"):
            raise ConfigError
        return 1 + 0.1 * abs(config["a"] - 7)

    def features(self, config):
        return config

    def seconds(self, config):
        return (
            self.predicted(config)
            * (1 + 0.1 * abs(config["b"] - 3))
            * (1 + 0.1 * abs(config["c"] - 9))
        )


def run(task, seed, trials):
    search, cost = KernelSearch(task, random.Random(seed)), CostModel()
    while search.attempts < trials and not search.exhausted:
        for config in search.propose(4, cost):
            search.observe(config, task.seconds(config))
        cost.fit([search.examples()])
    return search


def test_the_model_beats_random_search_with_three_times_the_trials():
    task, rng = Valley(), random.Random(0)
    guided = [run(task, seed, 32).best for seed in range(5)]
    blind = [min(task.seconds(task.sample(rng)) for _ in range(96)) for _ in range(50)]
    assert statistics.mean(guided) < statistics.mean(blind)


def test_a_seed_decides_the_proposals():
    def order(seed):
        return [candidate.key for candidate, _ in run(Valley(), seed, 12).measured]

    assert order(1) == order(1) != order(2)


def test_a_small_space_is_used_up_without_repeats():
    search = run(Valley(width=2), 0, 100)
    assert len({candidate.key for candidate, _ in search.measured}) == search.attempts == 16


def test_nearby_shapes_are_tried_first(tuned):
    record, task = trials_in(tuned[1])[0], Valley()
    near, far, unrelated = (dict.fromkeys("abcd", n) for n in (1, 2, 3))
    search = KernelSearch(task, random.Random(0))
    search.seed(
        [
            replace(record, summary="hill 64x64", config=unrelated),
            replace(record, summary="valley 9000x2", config=far),
            replace(record, summary="valley 64x64", config={"other": 1}),
            replace(record, summary="valley 64x96", config=near),
        ]
    )
    assert search.propose(3, CostModel()) == [task.default(), near, far]


def test_trials_go_to_the_kernel_that_takes_the_time():
    program, machine = Program.from_te(*distance_step()), Machine.of("llvm")
    strategy = Strategy(program, machine, (), History([], machine.target, "here"), 0, 0.0)
    slow, *fast = strategy.searches.values()
    for search in (slow, *fast):
        for config in search.propose(1, CostModel()):
            search.observe(config, 1.0 if search is slow else 0.01)
    assert fast and {key for key, _ in strategy.next_batch(8, 0.9)} == {slow.task.key}


@pytest.mark.parametrize(("seconds", "most"), [(1.0, 0), (0.03, 2), (0.02, 3), (0.01, 15)])
def test_losers_are_timed_briefly(seconds, most):
    calls = []
    times = timing.time_against(lambda number: calls.append(number) or seconds, seconds, best=0.01)
    assert set(times) == {seconds} and len(calls) <= most
    assert len(times) >= 5 or seconds > 0.01


def test_a_model_is_retrained_from_a_log_alone(tuned, tmp_path, monkeypatch):
    monkeypatch.setattr(learned, "MODELS", tmp_path)
    try:
        assert tuner.train_model(tuned[1]) == 8
        assert [path.name for path in tmp_path.iterdir()] == ["cpu.json"]
        ((_, group),) = logged_groups(tuned[1], "cpu")
        assert all(math.isfinite(candidate.predicted) for candidate, _ in group)
    finally:
        learned.trees_for.cache_clear()


def test_the_trees_learn_each_nests_factor_from_whole_kernels():
    rng = random.Random(0)

    def trial():
        terms = [Term(rng.uniform(0.2, 1), {"x": rng.choice([0.1, 0.3])}) for _ in range(3)]
        return terms, sum(term.seconds * (2 if term.features["x"] > 0.2 else 1) for term in terms)

    trees = boosting.train([[trial() for _ in range(10)] for _ in range(40)])
    assert trees.factor({"x": 0.3}) / trees.factor({"x": 0.1}) == pytest.approx(2, rel=0.03)


def test_the_shipped_model_ranks_by_todays_features(tuned):
    ((task, _),) = logged_groups(tuned[1], "cpu")
    rng = random.Random(0)
    configs = [task.sample(rng) for _ in range(50)]
    assert set(learned.trees_for("cpu").features) == set(task.terms(configs[0])[0].features)
    assert statistics.stdev(task.predicted(c) / task.estimate(c) for c in configs) > 0.01
