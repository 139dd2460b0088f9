"""Words against BPE under the original study's accounting, and then with its departures removed one at a time.

    python experiments/published.py --paras=10000 --preset=cpu

Any other flag goes to train.py. All but the last two steps are LOSSY: their tokens do not decode to the text, so
their figures are no code lengths, and compare with nothing outside this table.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import store
import torch
from lexicon.model import GPT, free_embedding
from tqdm import trange

from lexicon import cli, corpus, hardware, tokenize_words, train
from lexicon.comparison import stats
from lexicon.files import digest_of, write_text
from lexicon.flags import read_options, split_flags
from lexicon.run import arms, prepare, runs
from lexicon.settings import Config, method_of
from lexicon.tokenizer import fitting
from lexicon.tokenizer.baselines import GPT2_VOCAB
from lexicon.training import flops, optim, scoring
from lexicon.training.batches import Batches
from lexicon.training.step import make_step

seeds = 3  # run the seeds below this
out = ""  # the folder for each model's scores, which a later run skips; by default real/runs/audit

PIECES = re.compile(r"[a-zA-Z']+|[^\sa-zA-Z']").findall
COUNTED, CUT = 20000, 512  # paragraphs over which the study counts GPT-2's tokens; tokens of a paragraph that it scores
STEPS = [  # (what changes, the words' stream, the BPE's, the score)
    ("as published (lossy)", "folded-words", "split-bpe", "published"),
    ("every token is scored (lossy)", "folded-words", "split-bpe", "all_tokens"),
    ("the denominator is the text (lossy)", "folded-words", "split-bpe", "exact"),
    ("words pay for case (lossy)", "cased-words", "split-bpe", "exact"),
    ("words pay for spacing: `free` (the BPE is still lossy)", "word", "split-bpe", "exact"),
    ("the BPE loses its handicap: `bpe`", "word", "bpe", "exact"),
    ("the BPE is trained on the corpus: `bpe-trained`", "word", "bpe-trained", "exact"),
]
STREAMS = list(dict.fromkeys(stream for _, *streams, _ in STEPS for stream in streams))


class Coder(NamedTuple):
    encode: Callable[[str], list[int]]
    separator: int  # the last id

    def stream(self, paragraphs: Iterable[str]) -> np.ndarray:
        return np.fromiter(chain.from_iterable([*self.encode(p), self.separator] for p in paragraphs), np.int64)


def ranks(items: Iterable[Any], vocab: int) -> dict[Any, int]:
    """The study keeps 15,744 entries for its 16k, so with the bytes and the separator it has one more than we do."""
    return {item: 256 + i for i, (item, _) in enumerate(Counter(items).most_common(vocab - 256))}


def study_words(text: Iterable[str], vocab: int, case: Callable[[str], str]) -> Coder:
    """No piece has a space, so rare words run together."""
    index = ranks((case(piece) for paragraph in text for piece in PIECES(paragraph)), vocab)

    def encode(paragraph: str) -> list[int]:
        return [i for w in map(case, PIECES(paragraph)) for i in ([index[w]] if w in index else list(w.encode()))]

    return Coder(encode, 256 + len(index))


def study_bpe(text: Iterable[str], vocab: int) -> Coder:
    """Every piece gets a space, and one rare token sends its whole piece to bytes."""
    gpt2 = tokenize_words.fit("bpe", [], GPT2_VOCAB).encode
    index = ranks(chain.from_iterable(map(gpt2, islice(text, COUNTED))), vocab)

    def spell(piece: str) -> list[int]:
        ids = gpt2(piece)
        return [index[i] for i in ids] if index.keys() >= set(ids) else list(piece.encode())

    return Coder(lambda paragraph: [i for piece in PIECES(paragraph) for i in spell(" " + piece)], 256 + len(index))


def fit(stream: str, cfg: Config, text: corpus.Text) -> Coder:
    if stream == "split-bpe":
        return study_bpe(text, cfg.vocab)
    if stream.endswith("-words"):
        return study_words(text, cfg.vocab, str.lower if stream == "folded-words" else str)
    ours = tokenize_words.fit(stream, text, cfg.vocab)
    return Coder(ours.encode, ours.separator)


def learn(coder: Coder, tokens: np.ndarray, cfg: Config, machine: hardware.Machine) -> GPT:
    """What train.py does for a free table under the one-cycle schedule."""
    cli.require(len(tokens) > cfg.block_size, "the training text is too short; add text or lower --block_size")
    model = arms.seeded_model(cfg, lambda: free_embedding(coder.separator + 1, cfg.n_embd)).to(machine.device)
    n_steps = flops.count_steps(cfg, len(tokens), flops.step_flops(model, cfg))
    take_step = make_step(model, optim.make_optimizers(model, cfg, machine), Batches(tokens, cfg, machine), n_steps)
    for step in trange(n_steps, desc="training", leave=False):
        take_step(step)
    cli.require(all(torch.isfinite(p).all() for p in model.parameters()), runs.diverged(n_steps))
    return model.eval()


def score(model: GPT, coder: Coder, text: corpus.Text, machine: hardware.Machine, published: bool) -> dict[str, float]:
    bits = scoring.total_bits(model, coder.stream(text), coder.separator, machine)
    padded = sum(len(" ".join(PIECES(paragraph))) for paragraph in text)  # `2011` counts 7
    scores = {"exact": bits / text.chars, "all_tokens": bits / padded}
    if published:  # each paragraph alone and cut short, with its first token given
        alone = (np.array(coder.encode(paragraph)[:CUT]) for paragraph in text)
        scores["published"] = sum(scoring.total_bits(model, ids[1:], int(ids[0]), machine) for ids in alone) / padded
    return scores


def table(records: Sequence[dict[str, Any]]) -> list[str]:
    """In Markdown, over the seeds that have every stream."""
    scores = {(r["stream"], r["config"]["seed"]): r["scores"] for r in records}
    whole = sorted({seed for _, seed in scores if all((stream, seed) in scores for stream in STREAMS)})
    if not whole:
        return []
    lines = ["| accounting | words | BPE | words - BPE | change | seeds |", "|---|---|---|---|---|---|"]
    before = None
    for name, *streams, kind in STEPS:
        words, bpe = (np.array([scores[stream, seed][kind] for seed in whole]) for stream in streams)
        change = "" if before is None else stats.estimate(words - bpe - before)
        before = words - bpe
        gap = stats.estimate(before)
        lines.append(f"| {name} | {words.mean():.4f} | {bpe.mean():.4f} | {gap} | {change} | {len(whole)} |")
    return lines


def audit(stream: str, cfg: Config, splits: corpus.Splits, machine: hardware.Machine) -> dict[str, Any]:
    coder = fit(stream, cfg, splits["train"])
    tokens = coder.stream(splits["train"])
    scores = score(learn(coder, tokens, cfg, machine), coder, splits["test"], machine, stream in STEPS[0])
    record = {"format": 1, "stream": stream, "lossy": stream not in fitting.KINDS, "scores": scores}
    record |= {"config": asdict(cfg), "train_tokens": len(tokens), "paragraphs": splits["train"].paragraphs}
    return record | {"corpus_sha256": corpus.hashes(splits), "hardware": machine.describe()}


def identity(record: dict[str, Any]) -> str:
    place = record["hardware"]["device"], record["hardware"]["dtype"]
    return digest_of([record["stream"], method_of(record["config"]), record["corpus_sha256"], place])


def main(argv: Sequence[str] | None = None) -> None:
    flags, rest = split_flags(argv, ["--seeds", "--out", "--help", "-h"])
    options, records = read_options(globals(), flags), []
    cfg = train.configure([*rest, "--arm=free"])
    cli.require(
        options.seeds > 0 and cfg.schedule == "onecycle", "the audit needs --schedule=onecycle and --seeds above 0"
    )
    splits = prepare.load_splits(cfg)
    folder = Path(options.out or store.REAL / "runs" / "audit")
    places = [folder] if options.out else [folder, store.REAL / "audit"]
    stored = {identity(found.result): found.result for place in places for found in store.read(place, store.as_json)}
    with hardware.start(cfg.device, cfg.dtype) as machine:
        for seed in range(options.seeds):
            cfg = replace(cfg, seed=seed)
            for stream in STREAMS:
                wanted = {"stream": stream, "config": vars(cfg), "corpus_sha256": corpus.hashes(splits)}
                key = identity(wanted | {"hardware": machine.describe()})
                if key not in stored:
                    stored[key] = audit(stream, cfg, splits, machine)
                    name = f"{stream}-{cfg.preset}-{splits['train'].paragraphs}-seed{cfg.seed}-{key[:6]}.json"
                    write_text(folder / name, json.dumps(stored[key], indent=1) + "\n")
                record = stored[key]
                records.append(record)
                label = "lossy " if record["lossy"] else ""
                print(f"  seed {cfg.seed} {stream:<12} {label}bits/char {record['scores']['exact']:.4f}", flush=True)
    print("", *table(records), sep="\n")


if __name__ == "__main__":
    cli.run(main)
