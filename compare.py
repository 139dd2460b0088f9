"""Is my idea better? Train several arms at equal compute, and print their differences with intervals.

    python compare.py --data=demo --arms=bpe-trained,best,mine.py

The first arm is the baseline. Any other flag goes to train.py; the preset is small, or tiny with --data=demo.
The same command goes on after a kill, and trains only what is missing.
"""

import csv
import io
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from tqdm import tqdm

import checkpoint
import cli
import corpus
import hardware
import probe
import stats
import step
import train
from arms import HAD_TRIALS, Data, build_model, find, split_settings, take_flags
from cli import Config, require
from stats import Result

arms = "bpe-trained,best"  # with commas between: names, .py files or tokenizer.json files; best:rank=8 sets one's flag
seeds = 3  # runs of each arm; it takes two for a verdict
first_seed = 0  # the lowest of them
tune = False  # first give each arm five trials over its table's rate and its vocabulary, on the validation split
worth = False  # also run the baseline at two and four times the budget, to say how much compute a gain is worth
pairs = ""  # minimal pairs to score each run on, as in probe.py
jobs = 0  # runs at once; by default one for each GPU, or else for each core
out = "runs/compare"  # the folder for the runs, and for compare.json, .csv, .png and .pdf

OWN = "--arms", "--seeds", "--first_seed", "--tune", "--worth", "--pairs", "--jobs", "--out", "--help", "-h"
FORMAT = 1
TUNING_SEED = 1000
TRIALS = 5
BUDGETS = 2, 4  # of --worth


# ---- Running train.py, several runs at once. experiments/sweep.py uses this too. ----


@dataclass
class Job:
    flags: list[str]
    cfg: Config
    data: Data
    folder: Path
    process: subprocess.Popen | None = None

    def result(self) -> Result | None:
        path = self.folder / checkpoint.RESULT
        return stats.load(path) if path.exists() else None

    def metrics(self) -> list[dict[str, float]]:
        path = self.folder / checkpoint.METRICS
        whole_lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in whole_lines]

    @property
    def stderr(self) -> Path:
        return self.folder.with_name(f".{self.folder.name}.stderr")


@dataclass
class Runner:
    runs: Path
    n_jobs: int
    splits: dict[tuple, corpus.Splits] = field(default_factory=dict)  # each corpus is read once
    said: set[str] = field(default_factory=set)  # and each hint is given once

    def plan(self, flags: list[str]) -> Job:
        """This fills the caches, so that the jobs do not each do so."""
        with cli.without_repeats(self.said):
            cfg = train.configure(flags)
            text = cfg.data, cfg.paras, cfg.language
            if text not in self.splits:
                self.splits[text] = corpus.load(*text)
                corpus.count_leaks(self.splits[text])
            data = train.load_data(cfg, self.splits[text])
            if data.forest:
                cli.hint(train.describe_dictionary(cfg, data))
        with hardware.start(cfg.device, cfg.dtype) as machine:  # only runs alike in these pair, so each has its own
            train.check_size(cfg, data, machine)
            where = "{device}-{dtype}".format_map(machine.describe())
        return Job(flags, cfg, data, self.runs / f"{checkpoint.name_run(cfg, data)}-{where}")

    def finish(self, planned: Iterable[Job]) -> Iterator[Job]:
        """Train what is missing, and give each job as soon as it has its result."""
        waiting = list({job.folder: job for job in planned}.values())
        running: dict[int, Job] = {}  # by its place among the cores or the GPUs
        environments = job_environments(min(self.n_jobs, len(waiting)))
        bar = tqdm(desc="runs", total=len(waiting), leave=False, bar_format="{l_bar}{bar}| {elapsed}{postfix}")
        usual = signal.signal(signal.SIGTERM, signal.default_int_handler)  # as Ctrl-C, so that the runs stop too
        try:
            while waiting or running:
                for place, job in list(running.items()):
                    if job.process and job.process.poll() is None:
                        continue
                    if checkpoint.is_alive(job.folder):
                        continue  # a run that outlived a killed call is waited for
                    if job.process and not job.result():
                        said = job.stderr.read_text(encoding="utf-8", errors="replace").strip().splitlines()
                        cause = "".join(said[-1:]).removeprefix("error: ") if job.process.returncode > 0 else "killed"
                        raise cli.InputError(f"{job.cfg.arm} stopped in {job.folder}: {cause}")
                    waiting.insert(0, running.pop(place))
                while waiting and (waiting[0].result() or len(running) < len(environments)):
                    job = waiting.pop(0)
                    if job.result():
                        bar.update()
                        yield job
                        continue
                    place = min(set(range(len(environments))) - running.keys())
                    running[place] = job
                    if not checkpoint.is_alive(job.folder):
                        start(job, environments[place])
                steps = [f"{job.folder.name.split('-seed')[0]} at step {last_step(job)}" for job in running.values()]
                bar.set_postfix_str(f"{bar.n} of {bar.total} done; " + ", ".join(steps[:4]), refresh=False)
                if sys.stderr.isatty():
                    bar.refresh()
                time.sleep(0.2 if running else 0)
        finally:
            signal.signal(signal.SIGTERM, usual)
            bar.close()
            for job in running.values():
                if job.process:
                    job.process.terminate()
                    job.process.wait()


def last_step(job: Job) -> int:
    return max((int(line["step"]) for line in job.metrics()), default=0)


def start(job: Job, environment: dict[str, str]) -> None:
    resume = ["--resume"] if (job.folder / checkpoint.NAME).exists() else []
    command = [sys.executable, train.__file__, *job.flags, f"--out={job.folder}", *resume]
    job.folder.parent.mkdir(parents=True, exist_ok=True)
    with open(job.stderr, "wb") as said:
        same_hashes = {"PYTHONHASHSEED": "0"}  # an own arm may call hash()
        job.process = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=said, env=os.environ | same_hashes | environment
        )


def job_environments(n_jobs: int) -> list[dict[str, str]]:
    """A job's share of the cores, and its GPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [str(i) for i in range(hardware.count_gpus())]
    environments = []
    for i in range(n_jobs):
        environments.append({"OMP_NUM_THREADS": str(max(torch.get_num_threads() // n_jobs, 1))})
        if gpus and n_jobs > 1:
            environments[i]["CUDA_VISIBLE_DEVICES"] = gpus[i % len(gpus)]
    return environments


def count_jobs(cfg: Config) -> int:
    """One for each GPU, or for each core as far as memory allows. A device that is named by number takes one."""
    device = hardware.pick_device(cfg.device)
    if device.type == "cpu":
        return max(int(min(torch.get_num_threads(), hardware.memory(device) / 2e9)), 1)
    return hardware.count_gpus() if device.type == "cuda" and ":" not in cfg.device else 1


# ---- The plan ----


def rehearse(job: Job, n_jobs: int) -> tuple[int, float]:
    """The FLOPs of a job's step, and the seconds of one FLOP. An arm that cannot train fails here, and at once."""
    cfg, threads = job.cfg, torch.get_num_threads()
    with hardware.start(cfg.device, cfg.dtype) as machine:
        model = build_model(cfg, job.data).to(machine.device)
        torch.set_num_threads(max(threads // n_jobs, 1))
        try:
            with cli.blame(split_settings(cfg.arm)[0]):
                flops = step.step_flops(model, cfg)
                train_step = step.make_step(model, step.make_optimizers(model, cfg, machine), cfg, machine)
                for number in range(3):
                    began = time.perf_counter()
                    train_step(step.get_batch(job.data.streams["train"], cfg, number, machine)).item()
        finally:
            torch.set_num_threads(threads)
    return flops, (time.perf_counter() - began) / flops


def find_budget(job: Job) -> float:
    """The TFLOPs of the baseline's run, which all arms get."""
    cfg = job.cfg
    if cfg.tflops and not cfg.steps:
        return cfg.tflops
    flops = step.step_flops(build_model(cfg, job.data), cfg)
    n_steps = step.count_steps(cfg, len(job.data.streams["train"]), flops)
    require(n_steps < step.NO_LIMIT, "--schedule=constant has no length of its own; add --tflops")
    return (n_steps * flops + 1) / 1e12  # one more, so that rounding loses no step


def estimate_time(planned: dict[str, list[Job]], trials: int, n_jobs: int) -> None:
    seconds = []
    for own in planned.values():
        missing = [job for job in own if not job.result()]
        if missing:
            cfg, streams = missing[0].cfg, missing[0].data.streams
            flops, pace = rehearse(missing[0], n_jobs)
            scoring = flops / (cfg.batch_size * cfg.block_size) * (len(streams["valid"]) + len(streams["test"]))
            seconds += [5 + pace * (job.cfg.tflops * 1e12 + scoring) for job in missing + own[:1] * trials]
    if seconds:
        minutes = max(sum(seconds) / n_jobs, max(seconds)) / 60
        about = f"{minutes / 60:.1f} hours" if minutes > 100 else f"{max(minutes, 1):.0f} min"
        cli.hint(f"{len(seconds)} runs to train, {min(n_jobs, len(seconds))} at a time: about {about}")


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
            tried[name][rate, vocab] = stats.load(job.folder / checkpoint.RESULT)["valid"]["bits_per_char"]

    def best_of(name: str) -> tuple[float, int]:
        return min(tried[name], key=tried[name].__getitem__)  # of equals, the first

    attempt([(name, cfg.table_lr * factor, cfg.vocab) for name, cfg in usual.items() for factor in (1, 0.5, 2)])
    points = []
    for name, cfg in usual.items():
        if find(cfg.arm).tokenizer == "json":  # its vocabulary is fixed, so it gets two more rates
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


# ---- The answer ----


def verdict(gap: stats.Estimate) -> str:
    low, high = gap.bounds
    if gap.n == 1:
        return "no verdict from one seed"
    if gap.mean == gap.sd == 0:
        return "identical"
    if high < 0 or low > 0:
        return "better" if high < 0 else "worse"
    needed = stats.seeds_to_settle(gap)
    seeds = (
        f"about {needed} seeds would settle it" if needed else f"over {stats.MOST_SEEDS:,} seeds would not settle it"
    )
    return f"unclear: the interval takes in zero; {seeds}"


def interval(found: stats.Estimate) -> list[float] | None:
    return list(found.bounds) if found.n > 1 else None


def summarise(runs: list[Result], baseline: list[Result]) -> dict[str, Any]:
    """An arm's row. Its runs and the baseline's are in order of seed."""
    both = list(zip(runs, baseline, strict=True))
    gap = stats.estimate(a["bits_per_char"] - b["bits_per_char"] for a, b in both)

    def gap_in(part: str, key: Any) -> float:
        return fmean(a["test_parts"][part][key] - b["test_parts"][part][key] for a, b in both)

    chars = runs[0]["test_parts"]["block_chars"]
    over_text = stats.over_text([gap_in("block_bits", block) for block in range(len(chars))], chars)
    return {
        "bits_per_char": [run["bits_per_char"] for run in runs],
        "difference": gap.mean,
        "interval": interval(gap),
        "verdict": "baseline" if runs is baseline else verdict(gap),
        "text_interval": interval(over_text),
        "by_word_seen": {kind: gap_in("seen", kind) / sum(chars) for kind in runs[0]["test_parts"]["seen"]},
        "parameters": sum(runs[0]["parameters"].values()),
        "flops": fmean(run["flops"] for run in runs),
        "seconds": fmean(run["seconds"] for run in runs),
    }


def worth_of(score: float, curve: dict[float, float]) -> dict[str, Any]:
    """How much compute the baseline needs for a score. Nothing is read off beyond its measured points."""
    multiple = stats.compute_to_reach(score, curve)
    words = f"{multiple:.2f}x" if multiple else "under 1x" if score > curve[1] else f"over {BUDGETS[-1]}x"
    return {"worth": multiple, "worth_in_words": "1.00x" if score == curve[1] else words}


def grammar_of(job: Job, files: dict[str, list[probe.Pair]]) -> dict[str, float]:
    path = job.folder / f"probe-{cli.digest(files)[:12]}.json"
    if not path.exists():
        cli.hint(f"probing {job.folder}")
        machine = hardware.Machine(hardware.pick_device(job.cfg.device))
        cli.write_text(path, json.dumps(probe.accuracies(str(job.folder), job.cfg.arm, files, machine), indent=1))
    return json.loads(path.read_text(encoding="utf-8"))


def span(bounds: list[float] | None) -> str:
    return "{:+.4f} to {:+.4f}".format(*bounds) if bounds else ""


def cells_of(name: str, row: dict[str, Any]) -> dict[str, str]:
    compared = row["verdict"] != "baseline"
    cells = {"arm": name, "bits/char": f"{fmean(row['bits_per_char']):.4f}"}
    cells["difference"] = f"{row['difference']:+.4f}" if compared else ""
    cells["95% over seeds"] = span(row["interval"]) if compared else ""
    cells |= {"parameters": f"{row['parameters']:,}", "TFLOPs": f"{row['flops'] / 1e12:.4g}"}
    cells["seconds"] = f"{row['seconds']:.0f}"
    if "worth" in row:
        cells["worth"] = row["worth_in_words"]
    if "accuracy" in row:
        cells["grammar"] = f"{fmean(row['accuracy']):.4f}"
        cells["grammar, 95% of difference"] = span(row["accuracy_interval"]) if compared else ""
    return cells | {"verdict": row["verdict"] + ("" if row["tuned"] else " (untuned)")}


def print_table(rows: dict[str, dict[str, Any]]) -> None:
    table = [cells_of(name, row) for name, row in rows.items()]
    widths = {key: max(len(key), *(len(cells[key]) for cells in table)) for key in table[0]}
    for cells in [{key: key for key in widths}, *table]:
        print("  ".join(cells[key].ljust(width) for key, width in widths.items()).rstrip())
    for name, row in list(rows.items())[1:]:
        seen = ", ".join(f"{kind} {gap:+.4f}" for kind, gap in row["by_word_seen"].items())
        print(f"\n{name}: the difference in words seen in training {seen}")
        if row["text_interval"]:
            print(f"{name}: 95% over the text {span(row['text_interval'])}")


def as_csv(rows: dict[str, dict[str, Any]]) -> str:
    records = []
    for name, row in rows.items():
        record = {"arm": name, "bits_per_char": fmean(row["bits_per_char"]), "seeds": len(row["bits_per_char"])}
        record["difference"] = row["difference"]
        record["low"], record["high"] = row["interval"] or ("", "")
        record["text_low"], record["text_high"] = row["text_interval"] or ("", "")
        record |= {
            key: row[key] for key in ("verdict", "tuned", "parameters", "flops", "seconds", "worth") if key in row
        }
        record |= {f"seen {kind}": gap for kind, gap in row["by_word_seen"].items()}
        records.append(record | ({"accuracy": fmean(row["accuracy"])} if "accuracy" in row else {}))
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def plot(rows: dict[str, dict[str, Any]], folder: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 3.8), layout="constrained")
    gaps, curves = figure.subplots(1, 2)
    gaps.axvline(0, color="grey", linewidth=1)
    labels = [name.replace("$", r"\$") for name in rows]
    for i, row in enumerate(rows.values()):
        margin = row["interval"][1] - row["difference"] if row["interval"] else None
        gaps.errorbar(row["difference"], i, xerr=margin, fmt="o", capsize=4, color=f"C{i}")
        shown = row["curve"][len(row["curve"]) // 10 :]  # the first scores would flatten the others
        curves.plot([flops / 1e12 for flops, _ in shown], [score for _, score in shown], color=f"C{i}")
    gaps.set_yticks(range(len(rows)), labels)
    gaps.set(xlabel=f"test bits/char less {labels[0]}'s, with 95% intervals\n(left is better)")
    gaps.set_ylim(len(rows) - 0.5, -0.5)
    curves.set(xlabel="TFLOPs", ylabel="bits/char, start of the validation split")
    curves.legend(curves.lines, labels, frameon=False)
    for suffix in "png", "pdf":
        with cli.atomic(folder / f"compare.{suffix}") as file:
            figure.savefig(file, format=suffix, dpi=150)


def mean_curve(own: list[Job]) -> list[list[float]]:
    by_step = zip(*(job.metrics() for job in own), strict=False)
    return [[fmean(line[key] for line in lines) for key in ("flops", "valid_opening")] for lines in by_step]


def flags_by_arm(names: list[str], rest: list[str]) -> dict[str, list[str]]:
    """Each arm's flags for train.py. Its own settings come last, so that they beat the common ones."""
    found = {}
    for name in names:
        arm, own = take_flags(name)
        lengths = cli.split_flags(own, [f"--{key}" for key in train.LENGTHS])[0]
        require(not lengths, f"{name}: all arms get the same compute, so give the length once, as --tflops")
        found[name] = [*rest, f"--arm={arm}", *own]
    return found


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    own, rest = cli.split_flags(argv, OWN)
    cfg = cli.configure(globals(), own)
    names = [name.strip() for name in cfg.arms.split(",")]
    require(len(set(names)) == len(names) > 1, "--arms takes two or more different arms, the baseline first")
    require(cfg.seeds > 0 and cfg.jobs >= 0, "--seeds must be above 0, and --jobs 0 or more")
    for_one_run = cli.split_flags(rest, ["--arm", "--seed", "--resume"])[0]
    require(not for_one_run, "compare takes --arms and --seeds, and resumes by itself")
    all_seeds = range(cfg.first_seed, cfg.first_seed + cfg.seeds)
    require(not cfg.tune or TUNING_SEED not in all_seeds, f"seed {TUNING_SEED} is for tuning; choose other seeds")
    constants, chosen = train.read_flags(rest)
    if "preset" not in chosen:
        rest.append("--preset=tiny" if (constants | chosen)["data"] == "demo" else "--preset=small")
    files = probe.read(cfg.pairs) if cfg.pairs else {}

    # The budget is the baseline's.
    runner = Runner(Path(cfg.out, "runs"), cfg.jobs or count_jobs(train.configure(rest)))
    budget = find_budget(runner.plan(flags_by_arm(names, rest)[names[0]]))
    rest = cli.split_flags(rest, [f"--{key}" for key in train.LENGTHS])[1]
    flags = flags_by_arm(names, [*rest, f"--tflops={budget}"])

    def plan(name: str, multiple: int = 1) -> list[Job]:
        return [runner.plan([*flags[name], f"--tflops={budget * multiple}", f"--seed={seed}"]) for seed in all_seeds]

    def plan_all() -> tuple[dict[str, list[Job]], dict[int, list[Job]]]:
        return {name: plan(name) for name in names}, {n: plan(names[0], n) for n in BUDGETS if cfg.worth}

    planned, longer = plan_all()
    more = [job for own in longer.values() for job in own]
    estimate_time(planned | {names[0]: planned[names[0]] + more}, TRIALS if cfg.tune else 0, runner.n_jobs)
    tuning = search(runner, flags) if cfg.tune else {}
    if tuning:
        flags = {name: with_values(flags[name], found["table_lr"], found["vocab"]) for name, found in tuning.items()}
        planned, longer = plan_all()
    by_seed = [job for same_seed in zip(*planned.values(), *longer.values(), strict=True) for job in same_seed]
    list(runner.finish(by_seed))

    def results(own: list[Job]) -> list[Result]:
        return [stats.load(job.folder / checkpoint.RESULT) for job in own]

    runs = {name: results(own) for name, own in planned.items()}
    curve: dict[float, float] = {}
    for multiple, own_jobs in ({1: planned[names[0]]} | longer).items():
        curve[multiple] = fmean(run["bits_per_char"] for run in results(own_jobs))
    rows = {}
    for name, own_jobs in planned.items():
        row = rows[name] = summarise(runs[name], runs[names[0]])
        ran = own_jobs[0].cfg
        row["tuned"] = cfg.tune or name in HAD_TRIALS.get(f"{ran.preset} {ran.language}", ())
        row |= {"curve": mean_curve(own_jobs), "runs": [job.folder.as_posix() for job in own_jobs]}
        if tuning:
            row["tuning"] = tuning[name]
        if cfg.worth:
            row |= worth_of(fmean(row["bits_per_char"]), curve)
        if files:
            row["accuracy"] = [grammar_of(job, files)["all"] for job in own_jobs]
            gap = stats.estimate(a - b for a, b in zip(row["accuracy"], rows[names[0]]["accuracy"], strict=True))
            row["accuracy_interval"] = interval(gap)

    answer = {"format": FORMAT, "baseline": names[0], "seeds": list(all_seeds), "tflops": budget, "flags": rest}
    answer |= {"baseline_by_budget": curve, "arms": rows}
    cli.write_text(Path(cfg.out, "compare.json"), json.dumps(answer, indent=1) + "\n")
    cli.write_text(Path(cfg.out, "compare.csv"), as_csv(rows))
    plot(rows, Path(cfg.out))
    print_table(rows)
    cli.hint(f"wrote compare.json, .csv, .png and .pdf in {cfg.out}")
    return answer


if __name__ == "__main__":
    cli.run(main)
