"""compare.py's --tune: the same few trials for each arm, on the validation split."""

from typing import Any

from lexicon import cli, pairing, runs, train
from lexicon.jobs import Runner

TUNING_SEED = 1000
TRIALS = 5


def search(runner: Runner, flags: dict[str, list[str]]) -> dict[str, dict[str, Any]]:
    """Each arm tries its table's rate halved and doubled, and then at the best of the three, its vocabulary."""
    usual = {name: train.configure(own) for name, own in flags.items()}
    tried: dict[str, dict[tuple[float, int], float]] = {name: {} for name in flags}  # (rate, vocabulary) -> score

    def attempt(points: list[tuple[str, float, int]]) -> None:
        planned = []
        for name, rate, vocab in points:
            planned.append(runner.plan([*with_values(flags[name], rate, vocab), f"--seed={TUNING_SEED}"]))
        list(runner.finish(planned))
        for (name, rate, vocab), job in zip(points, planned, strict=True):
            tried[name][rate, vocab] = pairing.load(job.folder / runs.RESULT)["valid"]["bits_per_char"]

    def best_of(name: str) -> tuple[float, int]:
        return min(tried[name], key=tried[name].__getitem__)  # of equals, the first

    attempt([(name, cfg.table_lr * factor, cfg.vocab) for name, cfg in usual.items() for factor in (1, 0.5, 2)])
    points = []
    for name, cfg in usual.items():
        if cfg.arm.endswith(".json"):  # its vocabulary is fixed, so it gets two more rates
            points += [(name, cfg.table_lr * factor, cfg.vocab) for factor in (0.25, 4)]
        else:
            points += [(name, best_of(name)[0], vocab) for vocab in (max(cfg.vocab // 2, 257), cfg.vocab * 2)]
    attempt(points)

    found = {}
    for name, scores in tried.items():
        rate, vocab = best_of(name)
        edges = []
        for key, best, values in ("table_lr", rate, {r for r, _ in scores}), ("vocab", vocab, {v for _, v in scores}):
            if len(values) > 1 and best in (min(values), max(values)):
                edges.append(key)
                cli.hint(f"warning: the best {key} of {name} is at the search's edge; try {name}:{key}={best:g} next")
        trials = [{"table_lr": r, "vocab": v, "valid": score} for (r, v), score in scores.items()]
        found[name] = {"table_lr": rate, "vocab": vocab, "at_edge": edges, "trials": trials}
    return found


def with_values(flags: list[str], rate: float, vocab: int) -> list[str]:
    return [*flags, f"--table_lr={rate}", f"--vocab={vocab}"]
