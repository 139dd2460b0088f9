"""Time the way from text to shards, and measure how time and memory grow with ten times the corpus.

    python experiments/bench_data.py --data=wikitext

Each script runs as a user would run it, in a process of its own, from its start to its exit.
"""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from statistics import median

import tiktoken

from lexicon import cli, corpus, tokenize_words
from lexicon.files import atomic
from lexicon.flags import Options, read_options
from lexicon.tokenizer.baselines import GPT2_VOCAB

data = "wikitext"  # wikitext, a file or a folder
paras = 160000  # the large corpus, in training paragraphs; the small one is a tenth of it
preset = "study"  # the size at which train.py's memory is measured
tokenizers = "word,bpe-trained"  # the kinds to write shards with
rounds = 5  # timed turns of each encoder
out = ""  # the log to write; by default real/bench-data.log

ROOT = Path(__file__).resolve().parents[1]
HELD_OUT = 20  # paragraphs for train.py to score: enough to fill its batches, and it streams the rest


def run(script: str, *flags: str) -> str:
    """The seconds and the peak resident memory of a script."""
    began = time.perf_counter()
    with tempfile.TemporaryFile() as said:
        child = subprocess.Popen([sys.executable, ROOT / script, *flags], stdout=said, stderr=said)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        said.seek(0)
        cli.require(child.returncode == 0, f"{script} failed: {said.read()[-300:].decode(errors='replace').strip()}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{time.perf_counter() - began:7.1f} s {peak / 1e9:6.2f} GB"


def scripts(cfg: Options, splits: dict[str, corpus.Text], scratch: Path) -> Iterator[str]:
    sizes = splits["train"].paragraphs // 10, splits["train"].paragraphs
    for kind in cfg.tokenizers.split(","):
        for n in sizes:
            flags = f"--data={cfg.data}", f"--paras={n}", f"--tokenizer={kind}", f"--out={scratch}/{kind}-{n}"
            yield f"tokenize_words.py {kind:<12}{n:>9,} paragraphs{run('tokenize_words.py', *flags)}"
    (scratch / "text").mkdir()
    for split, text in splits.items():
        with open(scratch / "text" / f"{split}.txt", "w", encoding="utf-8") as file:
            file.writelines(line + "\n" for line in islice(text, None if split == "train" else HELD_OUT))
    common = f"--data={scratch}/text", f"--preset={cfg.preset}", "--steps=2", "--device=cpu", f"--cache={scratch}/cache"
    for n in sizes:
        cost = run("train.py", *common, f"--paras={n}", f"--out={scratch}/run-{n}")
        yield f"train.py {cfg.preset + ', 2 steps':<21}{n:>9,} paragraphs{cost}"


def encoders(text: list[str], n_rounds: int) -> Iterator[str]:
    """Ours against GPT-2's encoding in tiktoken itself, in turns, a paragraph a call, on one thread."""
    gpt2 = tokenize_words.fit("bpe", [], GPT2_VOCAB)
    ranks = {piece: i for i, piece in enumerate(gpt2.pieces)}
    theirs = tiktoken.Encoding("gpt2", pat_str=gpt2.pattern, mergeable_ranks=ranks, special_tokens={})
    contenders = {"word": tokenize_words.fit("word", text, 16000).encode, "tiktoken": theirs.encode_ordinary}
    megabytes = sum(len(paragraph.encode()) for paragraph in text) / 1e6
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(n_rounds):
        for name, encode in contenders.items():
            began = time.perf_counter()
            for paragraph in text:
                encode(paragraph)
            rates[name].append(megabytes / (time.perf_counter() - began))
    for name, found in rates.items():
        yield f"{name:<9}{median(found):6.2f} MB/s ({min(found):.2f} to {max(found):.2f}) on {megabytes:.1f} MB"
    yield f"word runs at {median(a / b for a, b in zip(*rates.values(), strict=True)):.2f} of tiktoken's rate"


def main(argv: Sequence[str] | None = None) -> None:
    cfg = read_options(globals(), argv)
    cli.require(cfg.rounds > 0 and cfg.paras >= 10, "--rounds must be above 0, and --paras 10 or more")
    cli.require(hasattr(os, "wait4"), "this benchmark reads a child's peak memory, which needs Linux or macOS")
    splits = corpus.load(cfg.data, cfg.paras)
    about = {"data": cfg.data, "machine": platform.machine(), "cores": os.cpu_count()}
    lines = [json.dumps(about | {name: version(name) for name in ("torch", "tiktoken", "regex", "rustbpe")})]
    with tempfile.TemporaryDirectory() as scratch:  # first, since a child's peak starts from its parent's
        lines += scripts(cfg, splits, Path(scratch))
    lines += encoders(list(islice(splits["train"], 10000)), cfg.rounds)
    print(*lines, sep="\n")
    with atomic(Path(cfg.out or ROOT / "real" / "bench-data.log")) as file:
        file.write("".join(line + "\n" for line in lines).encode())


if __name__ == "__main__":
    cli.run(main)
