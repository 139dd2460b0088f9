"""Which shape does each English relation have in a space of word vectors? Top-1 retrieval on held-out words.

    python experiments/atlas.py --spaces=bert,gpt2,runs/my-run --paras=10000 --out=runs/atlas

The spaces of one command share their words, their candidates and their splits.
"""

import io
import json
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import shapes
import torch
from shapes import SHAPES

from lexicon import cli, corpus, tokenize_words
from lexicon.corpus import downloads
from lexicon.files import atomic, digest_of
from lexicon.flags import Options, read_options
from lexicon.forest.build import find_forest
from lexicon.run import finished
from lexicon.tokenizer import dataset
from lexicon.tokenizer.baselines import GPT2_REPO, GPT2_REVISION, GPT2_VOCAB
from lexicon.training import bert_prior

spaces = "bert,gpt2"  # with commas between: bert, gpt2, or the folder of a run
wordnet = "/usr/share/wordnet"  # the folder of WordNet's data.noun and the rest, as Debian's wordnet-base has it
dictionary = ""  # a forest with derivation; by default dictionary/forest_v3.json
seed = 0  # of the splits, the nulls and the MLP
out = ""  # also write OUT.json, and the heat maps as OUT.png
# bert: the vectors that the proto arms start from, under the same flags
data = "wikitext"  # wikitext, demo, a file or a folder
paras = None  # use the first N training paragraphs; by default all
vocab = 16000  # of the word tokenizer
device = "auto"  # auto, cpu, cuda[:N] or mps
cache = "runs/.shards"  # where the vectors are kept

MIN_TRAIN, MIN_TEST = 60, 25  # pairs
INFLECTION = {"plural": ["noun.plural"], "3sg": ["verb.3sg"], "-ing": ["verb.ger"], "-ed": ["verb.past", "verb.ptcp"]}
INFLECTION["comparative"] = ["adj.comp"]
DERIVATION = {f"-{affix}": [f"suf.{affix}"] for affix in ("ness", "ly", "less", "tion", "ment", "er", "able")}
DERIVATION |= {f"{affix}-": [f"pre.{affix}"] for affix in ("un", "over", "re")}
DERIVATION["-tion"] += ["suf.ion", "suf.ation"]  # MorphyNet's other names for it
OF_LEMMAS = {"antonym": "antonyms", "derivationally related": "derivationally_related_forms"}  # -> NLTK's method
OF_SYNSETS = {
    name: name.replace(" ", "_") + "s"
    for name in ["hypernym", "hyponym", "similar to", "attribute", "entailment", "cause"]
    + [f"{kind} {side}" for side in ("meronym", "holonym") for kind in ("member", "part", "substance")]
}
FAMILIES = {"inflection": [*INFLECTION], "derivation": [*DERIVATION], "WordNet": [*OF_LEMMAS, *OF_SYNSETS]}

Relation = dict[str, Any]  # its counts, and if they suffice, scores[space][shape]


def read_space(name: str, cfg: Options) -> dict[str, torch.Tensor]:
    """word -> the vector of its token in running text, which has a leading space."""
    if name == "bert":
        splits = corpus.load(cfg.data, cfg.paras)
        tokens = dataset.tokenize("word", splits, cfg.vocab, {}, 0, Path(cfg.cache)).tokenizer.tokens
        table = bert_prior.load_prior(tokens, splits["train"], Path(cfg.cache), cfg.device)
    elif name == "gpt2":
        from safetensors import safe_open

        tokens = tokenize_words.fit("bpe", [], GPT2_VOCAB).tokens
        path = downloads.download("model.safetensors", "leave gpt2 out of --spaces", GPT2_REPO, revision=GPT2_REVISION)
        with safe_open(path, "pt") as file:
            table = file.get_tensor("wte.weight")
    else:
        model, tokenizer, _ = finished.load_model(name)
        tokens, table = tokenizer.texts, model.table().detach()
    return {token[1:]: row for token, row in zip(tokens, table, strict=True) if token[:1] == " " and row.any()}


def open_wordnet(folder: Path) -> Any:
    advice = "install Debian's wordnet-base, or give --wordnet the folder of WordNet 3's data.noun"
    cli.require((folder / "data.noun").is_file(), f"{folder} has no WordNet; {advice}")
    import nltk

    class Reader(nltk.corpus.reader.WordNetCorpusReader):
        """Debian leaves out the names of the 45 lexicographers' files and the sense index. No relation needs them."""

        def open(self, file: str) -> Any:
            return io.StringIO("".join(f"{i} - 0\n" for i in range(45))) if file == "lexnames" else super().open(file)

        def map_wn(self) -> None:
            return None

    nltk.data.path.append(str(folder.resolve()))
    with warnings.catch_warnings(action="ignore"):  # that it has only English
        return Reader(str(folder.resolve()), None)


def wordnet_links(reader: Any, words: Iterable[str]) -> Iterator[tuple[str, str, str]]:
    """(relation, source, target), over all the senses of a word."""
    for word in words:
        for lemma in (lemma for lemma in reader.lemmas(word) if lemma.name() == word):
            for name, method in OF_LEMMAS.items():
                yield from ((name, word, other.name()) for other in getattr(lemma, method)())
            for name, method in OF_SYNSETS.items():
                yield from ((name, word, w) for other in getattr(lemma.synset(), method)() for w in other.lemma_names())


def find_pairs(words: Sequence[str], forest: dict[str, Any], reader: Any) -> dict[str, shapes.Pairs]:
    relation = {slot: name for name, slots in (INFLECTION | DERIVATION).items() for slot in slots}
    links = [(relation[slot], root, form) for form, (slot, root) in forest["parent"].items() if slot in relation]
    row, pairs = {word: i for i, word in enumerate(words)}, defaultdict(set)
    for name, source, target in [*links, *wordnet_links(reader, words)]:
        if source != target and source in row and target in row:
            pairs[name].add((row[source], row[target]))
    return {name: sorted(pairs[name]) for names in FAMILIES.values() for name in names}


def table(relations: dict[str, Relation], space: str, score: str) -> Iterator[str]:
    """A family's mean is over its relations that have enough pairs. `se` is the row's largest standard error."""

    def cells(rows: list[Relation]) -> str:
        columns = [[(r["scores"][space][shape][score], r["sources"]) for r in rows] for shape in SHAPES]
        error = max(math.sqrt(sum(p * (1 - p) / n for p, n in column)) / len(rows) for column in columns)
        return "".join(f"{fmean(p for p, _ in column):12.3f}" for column in columns) + f"{error:7.3f}"

    yield f"  {'relation':<24}{'train':>6}{'test':>6}{''.join(f'{shape:>12}' for shape in SHAPES)}{'se':>7}"
    for family, names in FAMILIES.items():
        for name in names:
            r = relations[name]
            yield f"  {name:<24}{r['train']:6}{r['test']:6}" + (cells([r]) if "scores" in r else "  too few pairs")
        if scored := [relations[name] for name in names if "scores" in relations[name]]:
            yield f"  {f'{family.upper()}, mean of {len(scored)}':<36}{cells(scored)}"


def plot(relations: dict[str, Relation], names: Sequence[str], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((2.2 + 3.3 * len(names), 7.5), layout="constrained")
    for axes, space in zip(figure.subplots(1, len(names), sharey=True, squeeze=False)[0], names, strict=True):
        rows = [r["scores"][space] if "scores" in r else None for r in relations.values()]
        grid = [[row[shape]["top1"] if row else math.nan for shape in SHAPES] for row in rows]
        axes.imshow(grid, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        style: dict[str, Any] = dict(ha="center", va="center", size=8)
        for y, row in enumerate(rows):
            for x, value in enumerate(grid[y] if row else []):
                axes.text(x, y, f"{100 * value:.0f}", color="white" if value > 0.6 else "black", **style)
            if not row:
                axes.text((len(SHAPES) - 1) / 2, y, "too few pairs", color="grey", **style)
        for edge in len(INFLECTION), len(INFLECTION) + len(DERIVATION):
            axes.axhline(edge - 0.5, color="black", linewidth=1)
        axes.set_xticks(range(len(SHAPES)), list(SHAPES), rotation=45, ha="right")
        axes.set_yticks(range(len(rows)), [f"{name} ({r['test']})" for name, r in relations.items()], size=9)
        axes.set_title(Path(space).name, size=10)
    figure.suptitle("Top-1 retrieval of held-out words, in %, with the number of test pairs")
    figure.savefig(path, dpi=100)


def main(argv: Sequence[str] | None = None) -> None:
    cfg = read_options(globals(), argv)
    reader, forest = open_wordnet(Path(cfg.wordnet)), find_forest("v3", cfg.dictionary)
    vectors = {name: read_space(name, cfg) for name in cfg.spaces.split(",")}
    known = {*forest.get("roots", ()), *forest["parent"], *(root for _, root in forest["parent"].values())}
    words = sorted(known.intersection(*vectors.values()))  # a BPE also has parts of words
    cli.require(words, "these spaces have no word of the dictionary in common")
    tables = {name: torch.stack([space[word] for word in words]) for name, space in vectors.items()}
    if cfg.out:
        Path(cfg.out).parent.mkdir(parents=True, exist_ok=True)
    print(f"config {json.dumps(vars(cfg))}\n{len(words):,} words, WordNet {reader.get_version()}", flush=True)

    relations: dict[str, Relation] = {}
    for name, pairs in find_pairs(words, forest, reader).items():
        parts = shapes.split(pairs, cfg.seed)
        found = relations[name] = {"train": len(parts.train), "test": len(parts.test), "sources": len(dict(parts.test))}
        if len(parts.train) >= MIN_TRAIN and len(parts.test) >= MIN_TEST:
            cli.hint(f"fitting {name}")
            found["scores"] = {
                space: {shape: shapes.measure(rows, parts, shape, cfg.seed) for shape in SHAPES}
                for space, rows in tables.items()
            }
    for score, title in ("top1", "top-1 retrieval"), ("null", "the null, fitted to random pairs"):
        for space, rows in tables.items():
            print(f"\n--- {space}, {rows.shape[1]} dimensions: {title} ---", *table(relations, space, score), sep="\n")
    if cfg.out:
        result = {"format": 1, "config": vars(cfg), "words": len(words), "words_sha256": digest_of(words)}
        with atomic(Path(f"{cfg.out}.json")) as file:
            file.write(json.dumps(result | {"relations": relations}, indent=1).encode() + b"\n")
        plot(relations, list(tables), Path(f"{cfg.out}.png"))


if __name__ == "__main__":
    cli.run(main)
