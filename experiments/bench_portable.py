"""Time portable.py: training, with its memory; learning cuts; and encoding, beside a plain Unigram of the same size.

    python experiments/bench_portable.py --data=PATH

Each turn encodes the held-out text, a paragraph a call, with a tokenizer that has not yet met any of its words.
"""

import resource
from collections.abc import Sequence
from functools import partial
from statistics import median

from bench_morph import seconds
from lexicon.portable import train_tokenizer
from tokenizers import Tokenizer, pre_tokenizers

from lexicon import cli, corpus, learn_cuts
from lexicon.flags import read_options

data = "demo"  # demo, wikipedia, a file or a folder
paras = None  # use the first N training paragraphs; by default all
rounds = 5  # timed turns of encoding


def plain_unigram(ours: Tokenizer) -> Tokenizer:
    """The same pieces over the library's own byte-level split, with no normalizer and no marks."""
    plain = Tokenizer(ours.model)
    plain.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return plain


def encode_all(tokenizer: Tokenizer, paragraphs: Sequence[str]) -> None:
    for paragraph in paragraphs:
        tokenizer.encode(paragraph)


def main(argv: Sequence[str] | None = None) -> None:
    cfg = read_options(globals(), argv)
    cli.require(cfg.rounds > 0, "--rounds must be above 0")
    splits = corpus.load(cfg.data, cfg.paras)
    print(f"--- {cfg.data}, {splits['train'].chars:,} characters ---")
    trained = []
    for name, cuts in ("train", None), ("train with cuts", learn_cuts):
        took = seconds(partial(lambda cuts: trained.append(train_tokenizer(splits["train"], cuts=cuts)), cuts))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # on Linux
        print(f"  {name:<16} {took:6.1f} s, peak {peak:.2f} GB, {trained[-1].get_vocab_size():,} tokens", flush=True)

    held_out = [*splits["valid"], *splits["test"]]
    megabytes = sum(len(paragraph.encode()) for paragraph in held_out) / 1e6
    files = {"ours": trained[0].to_str(), "plain Unigram": plain_unigram(trained[0]).to_str()}
    rates: dict[str, list[float]] = {name: [] for name in files}
    for _ in range(cfg.rounds):
        for name, file in files.items():
            rates[name].append(megabytes / seconds(partial(encode_all, Tokenizer.from_str(file), held_out)))
    for name, speeds in rates.items():
        print(f"  {name:<16} {median(speeds):6.2f} MB/s ({min(speeds):.2f} to {max(speeds):.2f}) on {megabytes:.1f} MB")
    print(f"  ours encodes at {median(rates['ours']) / median(rates['plain Unigram']):.2f} of the plain one's speed")


if __name__ == "__main__":
    cli.run(main)
