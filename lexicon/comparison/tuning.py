"""compare.py's --tune: a walk over each arm's rate, vocabulary and decay, on the validation split."""

from typing import Any

from lexicon import cli, presets
from lexicon.comparison.jobs import Job, Runner
from lexicon.settings import DEFAULTS
from lexicon.tokenizer.tokens import MAX_VOCAB
from lexicon.training import flops, optim

TUNING_SEED = 1000
TRIALS = 12  # the most for one arm
MANY_PASSES = 4  # from which the decay is tried too

Point = dict[str, float]  # flag -> value
Trials = list[tuple[Point, float]]  # each with its validation bits/char


def start_of(job: Job) -> Point:
    """The values that an arm has without tuning."""
    cfg, point = job.cfg, {"table_lr": job.cfg.table_lr}
    if job.arm.tokenizer != "json":  # whose vocabulary is fixed
        point["vocab"] = cfg.vocab
    passes = flops.rough_passes(cfg, job.data.tokenizer.vocab_size, len(job.data.streams["train"]))
    if passes >= MANY_PASSES:
        point["weight_decay"] = presets.rounded(optim.decay_of(cfg, passes)) or DEFAULTS["weight_decay"]
    return point


def as_flags(point: Point) -> list[str]:
    whole_decay = ["--repeat_decay=0"] if "weight_decay" in point else []
    return [f"--{key}={value}" for key, value in point.items()] + whole_decay


def best_of(trials: Trials) -> Point:
    return min(trials, key=lambda trial: trial[1])[0]  # of equals, the first


def beyond(trials: Trials, key: str) -> list[Point]:
    """The best point with one value halved or doubled, where that goes past all that was tried."""
    best, tried = best_of(trials), [point[key] for point, _ in trials]
    steps = [best[key] / 2, best[key] * 2]
    if key == "vocab":
        steps = [min(max(int(size), 257), MAX_VOCAB) for size in steps]
    return [best | {key: value} for value in steps if not min(tried) <= value <= max(tried)]


def next_points(trials: Trials) -> list[Point]:
    """Each value is halved and doubled in turn. After that, the walk goes on wherever the best is at an edge."""
    for key in sorted(best_of(trials), key=lambda key: len({point[key] for point, _ in trials})):
        if points := beyond(trials, key):
            return points[: TRIALS - len(trials)]
    return []


def search(runner: Runner, flags: dict[str, list[str]]) -> dict[str, dict[str, Any]]:
    """Each arm's best values, those of them that are still at an edge, and its trials."""
    trials: dict[str, Trials] = {name: [] for name in flags}
    points = [(name, start_of(runner.plan(argv))) for name, argv in flags.items()]
    while points:
        jobs = [runner.plan([*flags[name], *as_flags(point), f"--seed={TUNING_SEED}"]) for name, point in points]
        list(runner.finish(jobs))
        for (name, point), job in zip(points, jobs, strict=True):
            trials[name].append((point, job.result()["valid"]["bits_per_char"]))
        points = [(name, point) for name in flags for point in next_points(trials[name])]

    found = {}
    for name, tried in trials.items():
        best = best_of(tried)
        edges = [key for key in best if beyond(tried, key)]
        for key in edges:
            still = f"after {TRIALS} trials the best {key} of {name} is still at the search's edge"
            cli.hint(f"warning: {still}; try {name}:{key}={best[key]:g} next")
        found[name] = best | {"at_edge": edges, "trials": [point | {"valid": score} for point, score in tried]}
    return found
