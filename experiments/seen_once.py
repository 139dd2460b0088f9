"""Print the share of a training text's running words that it has only once, whatever their case.

    python experiments/seen_once.py --data=PATH,PATH

It is about the chance that the next word is new. ladder.py asks whether it predicts what an arm gains.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from lexicon import cli, corpus
from lexicon.flags import read_options
from lexicon.training.word_bits import bare

data = "demo"  # files or folders, with commas between


def share_seen_once(paragraphs: Iterable[str]) -> float:
    counts = Counter(bare(word).casefold() for paragraph in paragraphs for word in paragraph.split())
    del counts[""]
    cli.require(counts, "the text has no words")
    return sum(n == 1 for n in counts.values()) / counts.total()


def main(argv: Sequence[str] | None = None) -> None:
    for path in read_options(globals(), argv).data.split(","):
        print(f"{share_seen_once(corpus.load(path, None)['train']):.4f}  {path}")


if __name__ == "__main__":
    cli.run(main)
