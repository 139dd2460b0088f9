"""Is my idea better? Train several arms at equal compute, and print their differences with intervals.

    python compare.py --data=demo --arms=bpe-trained,portable-best,mine.py

The first arm is the baseline. Any other flag goes to train.py; the preset is small, or tiny with --data=demo.
The same command goes on after a kill, and trains only what is missing.
"""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from lexicon import cli, presets, probe, train
from lexicon.cli import require
from lexicon.comparison import html, stats, tables
from lexicon.comparison.jobs import Job, Runner, count_jobs, estimate_time
from lexicon.comparison.tuning import TRIALS, TUNING_SEED, as_flags, search
from lexicon.comparison.verdict import interval, summarise, worth_of
from lexicon.corpus import minimal_pairs
from lexicon.files import digest_of
from lexicon.flags import read_options, split_flags
from lexicon.run import config
from lexicon.run.arms import build_model, take_settings
from lexicon.settings import LENGTHS
from lexicon.training import arm_checks, flops

arms = "bpe-trained,portable-best"  # with commas between: names, .py or tokenizer.json files; best:rank=8 sets a flag
seeds = 3  # runs of each arm; it takes two for a verdict
first_seed = 0  # the lowest of them
tune = False  # first give each arm up to 12 trials over its rate, vocabulary and decay, on the validation split
worth = False  # also run the baseline at two and four times the budget, to say how much compute a gain is worth
pairs = ""  # minimal pairs to score each run on, as in probe.py
jobs = 0  # runs at once; by default one for each GPU, or else for each core
out = "runs/compare"  # the folder for the runs, and for compare.html, .json, .csv, .png and .pdf

NOT_PASSED_ON = "--arms", "--seeds", "--first_seed", "--tune", "--worth", "--pairs", "--jobs", "--out", "--help", "-h"
FORMAT = 1

BUDGETS = 2, 4  # of --worth


def flags_by_arm(names: list[str], rest: list[str]) -> dict[str, list[str]]:
    """Each arm's flags for train.py. Its own settings come last, so that they beat the common ones."""
    found = {}
    for name in names:
        arm, of_arm = take_settings(name)
        lengths = split_flags(of_arm, [f"--{key}" for key in LENGTHS])[0]
        require(not lengths, f"{name}: all arms get the same compute, so give the length once, as --tflops")
        found[name] = [*rest, f"--arm={arm}", *of_arm]
    return found


def find_budget(job: Job) -> float:
    """The TFLOPs of the baseline's run, which all arms get."""
    cfg = job.cfg
    if cfg.budget:
        return cfg.budget
    cost = flops.step_flops(build_model(job.arm, cfg, job.data), cfg)
    n_steps = flops.count_steps(cfg, len(job.data.streams["train"]), cost)
    require(n_steps < flops.NO_LIMIT, "--schedule=constant has no length of its own; add --tflops")
    return (n_steps * cost + 1) / 1e12  # one more, so that rounding loses no step


def has_its_own_loss(job: Job) -> bool:
    it_matters = bool(job.arm.model_file and (job.cfg.negatives or job.cfg.copy))
    return it_matters and not arm_checks.calls_head_loss(build_model(job.arm, job.cfg, job.data))


def had_trials(job: Job) -> bool:
    """On this very text, with these very settings."""
    cfg = job.cfg
    return (cfg.data, cfg.preset) == ("demo", "tiny") and cfg.arm in presets.TRIED_ON_THE_DEMO and config.is_plain(cfg)


def mean_curve(arm_jobs: list[Job]) -> list[list[float]]:
    """The score of the validation split's start, moved up or down so that it ends at the score of all of that split."""
    curves = []
    for job in arm_jobs:
        lines = job.metrics()
        shift = lines[-1]["valid"] - lines[-1]["valid_opening"]
        curves.append([(line["flops"], line["valid_opening"] + shift) for line in lines])
    return [[fmean(values) for values in zip(*points, strict=True)] for points in zip(*curves, strict=False)]


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    for_compare, rest = split_flags(argv, NOT_PASSED_ON)
    cfg = read_options(globals(), for_compare)
    names = [name.strip() for name in cfg.arms.split(",")]
    require(len(set(names)) == len(names) > 1, "--arms takes two or more different arms, the baseline first")
    require(cfg.seeds > 0 and cfg.jobs >= 0, "--seeds must be above 0, and --jobs 0 or more")
    for_one_run = split_flags(rest, ["--arm", "--seed", "--resume"])[0]
    require(not for_one_run, "compare takes --arms and --seeds, and resumes by itself")
    all_seeds = range(cfg.first_seed, cfg.first_seed + cfg.seeds)
    require(not cfg.tune or TUNING_SEED not in all_seeds, f"seed {TUNING_SEED} is for tuning; choose other seeds")
    given = config.read_flags(vars(train), rest)
    require("minutes" not in given, "all arms get the same compute, and not the same time; give --tflops for --minutes")
    if "preset" not in given and "init" not in given:
        rest.append("--preset=tiny" if given.get("data") == "demo" else "--preset=small")
    files = minimal_pairs.read(cfg.pairs) if cfg.pairs else {}

    # The budget is the baseline's. Every arm takes its sizes from the length as it was given, and spends that budget.
    runner = Runner(train, Path(cfg.out, "runs"), cfg.jobs or count_jobs(train.configure(rest)))
    firsts = [runner.plan(argv) for argv in flags_by_arm(names, rest).values()]
    budget = find_budget(firsts[0])
    if any(map(has_its_own_loss, firsts)):
        cli.hint("a model computes its own loss, so all arms take the full softmax, and none has a copy head")
        rest += ["--negatives=0", "--copy=0"]
    spend = [] if all(job.cfg.budget == budget for job in firsts) else [f"--spend={budget}"]
    flags = flags_by_arm(names, [*rest, *spend])

    tuning: dict[str, dict[str, Any]] = {}

    def plan(name: str, multiple: int = 1) -> list[Job]:
        found = tuning.get(name, {})
        keys = ["table_lr", "vocab"] + (["weight_decay"] if multiple == 1 else [])  # a longer run wants another decay
        argv = [*flags[name], *as_flags({key: found[key] for key in keys if key in found})]
        if multiple > 1:  # more --tflops may grow the model, and may stop short
            argv.append(f"--{'spend' if spend or 'spend' in given else 'tflops'}={budget * multiple}")
        return [runner.plan([*argv, f"--seed={seed}"]) for seed in all_seeds]

    def plan_all() -> tuple[dict[str, list[Job]], dict[int, list[Job]]]:
        return {name: plan(name) for name in names}, {n: plan(names[0], n) for n in BUDGETS if cfg.worth}

    planned, longer = plan_all()
    texts = {digest_of(arm_jobs[0].meta["corpus"]) for arm_jobs in planned.values()}
    require(len(texts) == 1, "the arms' settings give them different texts; give --language once, for all")
    more = [job for arm_jobs in longer.values() for job in arm_jobs]
    estimate_time(planned | {names[0]: planned[names[0]] + more}, TRIALS if cfg.tune else 0, runner.n_jobs)
    if cfg.tune:
        tuning = search(runner, flags)
        planned, longer = plan_all()
    by_seed = [job for same_seed in zip(*planned.values(), *longer.values(), strict=True) for job in same_seed]
    list(runner.finish(by_seed))

    runs = {name: [job.result() for job in arm_jobs] for name, arm_jobs in planned.items()}
    curve: dict[float, float] = {}
    for multiple, arm_jobs in ({1: planned[names[0]]} | longer).items():
        curve[multiple] = fmean(job.result()["bits_per_char"] for job in arm_jobs)
    rows = {}
    for name, arm_jobs in planned.items():
        row = rows[name] = summarise(runs[name], runs[names[0]])
        row |= {"tokenizer": arm_jobs[0].arm.tokenizer, "tuned": cfg.tune or had_trials(firsts[names.index(name)])}
        row |= {"curve": mean_curve(arm_jobs), "runs": [job.folder.as_posix() for job in arm_jobs]}
        if tuning:
            row["tuning"] = tuning[name]
        if cfg.worth:
            row |= worth_of(fmean(row["bits_per_char"]), curve)
        if files:
            probed = [probe.kept_accuracies(job.folder, job.cfg.arm, files, job.cfg.device) for job in arm_jobs]
            row["accuracy"] = [accuracies["all"] for accuracies in probed]
            gap = stats.estimate(a - b for a, b in zip(row["accuracy"], rows[names[0]]["accuracy"], strict=True))
            row["accuracy_interval"] = interval(gap)

    answer = {"format": FORMAT, "baseline": names[0], "seeds": list(all_seeds), "tflops": budget}
    answer["flags"] = split_flags(rest, [f"--{key}" for key in LENGTHS])[1]
    answer |= {"corpus_sha256": by_seed[0].meta["corpus"], "baseline_by_budget": curve, "arms": rows}
    tables.write(answer, html.render(answer, html.gather(planned)), Path(cfg.out))
    tables.print_table(rows)
    cli.hint(f"wrote compare.json, .csv, .png and .pdf in {cfg.out}; open compare.html there to see where the bits go")
    return answer


if __name__ == "__main__":
    cli.run(main)
