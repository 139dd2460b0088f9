"""Time score, generate and suggest, beside transformers on the same export.

    python experiments/bench_use.py my-model --data=FILE

transformers gets batches that are sorted by length, and its cache. It has no copy head to compute, and ours has.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from itertools import batched, cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from lexicon import ROOT, cli
from lexicon.corpus import readers
from lexicon.flags import read_options
from lexicon.use import search
from lexicon.use.language_model import LanguageModel
from lexicon.use.spelling import WORD

data = ""  # a file of text in the model's language
lines = 100_000  # in the large input, each cut to its first 40 characters

TOKENS, PROMPTS, WORD_TOKENS = 100, 30, 6
THEIR_COMMAND = """import sys, torch, transformers as t
model, tokenizer = t.AutoModelForCausalLM.from_pretrained(sys.argv[1]), t.AutoTokenizer.from_pretrained(sys.argv[1])
print(model.generate(**tokenizer("a", return_tensors="pt"), max_new_tokens=1))"""


class Theirs:
    def __init__(self, folder: str) -> None:
        self.model: Any = AutoModelForCausalLM.from_pretrained(folder)
        self.tokenizer: Any = AutoTokenizer.from_pretrained(folder)

    @torch.inference_mode()
    def score(self, texts: list[str]) -> list[float]:
        encoded, nats = self.tokenizer([f"\n{text}\n" for text in texts]).input_ids, []
        for some in batched(sorted(encoded, key=len), 64):
            batch = self.tokenizer.pad({"input_ids": list(some)}, return_tensors="pt")
            logits = self.model(batch.input_ids[:, :-1], use_cache=False).logits
            losses = F.cross_entropy(logits.flatten(0, 1), batch.input_ids[:, 1:].flatten(), reduction="none")
            nats += (losses.view(len(some), -1) * batch.attention_mask[:, 1:]).sum(1).tolist()
        return nats

    def generate(self, prompt: str) -> str:
        given = self.tokenizer("\n" + prompt, return_tensors="pt")
        how = dict(do_sample=True, temperature=0.8, top_k=200, max_new_tokens=TOKENS, eos_token_id=None)
        return self.tokenizer.decode(self.model.generate(**given, **how, max_length=None)[0])

    def suggest(self, text: str, ours: LanguageModel) -> list[str]:
        """Its beam search, as wide as ours, and held to the tokens that agree with the text."""
        speller, opening = ours.speller, ours.speller.opening(text)
        everything, n_beams = list(range(ours.tokenizer.vocab_size)), search.BEAM + 3 * search.BEAM_PER_WORD

        def allowed(_: int, ids: torch.Tensor) -> list[int]:
            spelled = speller.spelled(ids[len(opening.context) :].tolist())
            partial, whole = speller.next_tokens(spelled, opening.starts)
            return [*partial, *whole] or everything

        how = dict(num_beams=n_beams, num_return_sequences=n_beams, max_new_tokens=WORD_TOKENS, max_length=None)
        found = self.model.generate(torch.tensor([opening.context]), prefix_allowed_tokens_fn=allowed, **how)
        texts = self.tokenizer.batch_decode(found[:, len(opening.context) :])
        return list(dict.fromkeys(opening.fragment + WORD.match(text, len(opening.typed))[0] for text in texts))


def race(name: str, ours: Callable[[], object], theirs: Callable[[], object], rounds: int = 5) -> None:
    def seconds(work: Callable[[], object]) -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    mine, peer = map(median, zip(*[(seconds(ours), seconds(theirs)) for _ in range(rounds)], strict=True))
    print(f"{name:44}{mine:10.4f}{peer:14.4f}{peer / mine:8.1f}", flush=True)


def command(*words: str | Path) -> Callable[[], object]:
    return lambda: subprocess.run([sys.executable, *words], check=True, capture_output=True)


def main(argv: Sequence[str] | None = None) -> None:
    cfg = read_options(globals(), argv, folder=True)
    cli.require(Path(cfg.data).is_file(), "name a file of text with --data")
    texts = [text[:40].rstrip() for text in islice(cycle(readers.read([Path(cfg.data)])), cfg.lines)]
    ours, theirs, prompts = LanguageModel(cfg.folder), Theirs(cfg.folder), texts[:PROMPTS]
    print(f"{ours.model.config}, {ours.tokenizer.vocab_size:,} tokens, {torch.get_num_threads()} threads")
    print(f"{'seconds':44}{'ours':>10}{'transformers':>14}{'ratio':>8}")
    race("score 10 lines", lambda: ours.score(texts[:10]), lambda: theirs.score(texts[:10]), 21)
    race(f"score {len(texts):,} lines", lambda: ours.score(texts), lambda: theirs.score(texts), 1)
    start = texts[0][:15]
    race(f"generate {TOKENS} tokens", lambda: ours.generate(start, TOKENS), lambda: theirs.generate(start))
    mine, peers = lambda: [ours.suggest(p) for p in prompts], lambda: [theirs.suggest(p, ours) for p in prompts]
    race(f"suggest 3 words, {len(prompts)} times", mine, peers, 3)
    same = sum(any(word in found for word, _ in words[:1]) for words, found in zip(mine(), peers(), strict=True))
    print(f"  their beams hold our first word {same} times")

    print("as commands, beside one that only loads the model in transformers and takes one token:")
    loading = command("-c", THEIR_COMMAND, cfg.folder)
    race("sample.py", command(ROOT / "sample.py", cfg.folder, f"--tokens={TOKENS}"), loading, 1)
    race("sample.py --suggest", command(ROOT / "sample.py", cfg.folder, f"--prompt={start}", "--suggest=3"), loading, 1)
    with tempfile.TemporaryDirectory() as scratch:
        for some in texts[:10], texts:
            (path := Path(scratch, "lines.txt")).write_text("\n".join(some), encoding="utf-8")
            scoring = command(ROOT / "evaluate.py", cfg.folder, f"--data={path}", "--lines")
            race(f"evaluate.py --lines, {len(some):,}", scoring, loading, 1)


if __name__ == "__main__":
    cli.run(main)
