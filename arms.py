"""The arms and the presets, as rows. An arm is a tokenizer, a function that builds its table, and its tuned values."""

import ast
import inspect
import math
import os
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import regex
import torch
from torch import nn
from tqdm import tqdm

import cli
import corpus
import forests
import hardware
import shards
import tokenize_words
from cli import Config, InputError, require
from model import GPT, STD, AffineEmbedding, ComputedEmbedding, FactoredEmbedding, GPTConfig, free_embedding

Values = dict[str, Any]  # flag -> value
Table = ComputedEmbedding | nn.Embedding


@dataclass(frozen=True)
class Data:
    """What an arm trains on."""

    splits: corpus.Splits
    forest: forests.Forest  # empty if the arm needs none
    tokenizer: tokenize_words.Tokenizer
    streams: dict[str, shards.Stream]
    tokens_sha256: str


# ---- Presets. `study` has every flag that a preset may set, and the others replace some of its values. ----

STUDY: Values = dict(trunk="gpt2", n_layer=6, n_head=6, n_embd=384, block_size=512, vocab=16000, rank=32)
STUDY |= dict(optimizer="adamw", lr=6e-4, table_lr=0.0, muon_lr=0.02, beta2=0.999, grad_clip=1.0)
STUDY |= dict(weight_decay=0.1, repeat_decay=0.0, batch_size=24, windows="random")
STUDY |= dict(schedule="onecycle", steps=None, tflops=None, passes=2.0, warmup=200, eval_every=250, patience=5)

SMALL: Values = dict(trunk="modern", n_layer=4, n_head=2, n_embd=64, block_size=128, vocab=18000, rank=16)
SMALL |= dict(optimizer="muon", lr=0.02, table_lr=0.03, beta2=0.99, weight_decay=0.0, repeat_decay=0.013)
SMALL |= dict(batch_size=16, windows="passes", schedule="trapezoid", tflops=25.0)

LARGE = SMALL | dict(n_layer=8, n_head=6, n_embd=384, block_size=512, vocab=32000, rank=32, batch_size=32)
LARGE |= dict(lr=0.01, table_lr=0.015, muon_lr=0.01, weight_decay=0.02, tflops=20000.0)

CPU: Values = dict(n_layer=2, n_head=4, n_embd=128, block_size=64, batch_size=16, passes=1.0, lr=1.5e-3, table_lr=0.03)

TINY: Values = dict(n_layer=1, n_head=2, n_embd=64, block_size=64, batch_size=16, vocab=2000, rank=8, steps=200)
TINY |= dict(lr=5e-3, table_lr=0.04, warmup=10, eval_every=50)

PRESETS = {"study": STUDY, "small": SMALL, "large": LARGE, "cpu": CPU, "tiny": TINY}


def vocabs(**by_language: int) -> dict[str, Values]:
    """The vocabulary that did best in each language's trials at `small`."""
    return {f"small {language}": dict(vocab=size) for language, size in by_language.items()}


def rates(times: float) -> dict[str, Values]:
    """The multiple of the baseline's rates that did best in an arm's trials at `small`."""
    return {"small": dict(lr=times * SMALL["lr"], table_lr=times * SMALL["table_lr"])}


# What the arms were tuned to: by preset, and then by preset and language. An arm without trials borrows from its kin.
BASELINE = vocabs(ru=13000) | {
    "cpu": dict(vocab=12000, passes=1.2, table_lr=0.03),  # 1.2 passes at 12,000 tokens cost as much as one at 16,000
    "tiny": dict(lr=1.5e-3, table_lr=0.02),
}
FACTORED = vocabs(ru=18000, de=18000, en=30000) | {
    "small": dict(vocab=20000, rank=4, lr=0.006, table_lr=0.012),
    "large": dict(lr=0.003, table_lr=0.006),
    "cpu": dict(vocab=12000, passes=1.2, table_lr=0.01, rank=16),
    "tiny": dict(table_lr=0.01),
}
MORPH_FACTORED = FACTORED | vocabs(fi=14000, ru=18000, de=13000, en=22000)  # the same table over the tokens of `morph`
MORPH_FACTORED["small"] = FACTORED["small"] | dict(vocab=18000)
FREE, AFFINE = rates(2), rates(0.5)
OF_THE_STUDY = ["free", "translate", "linear", "affine", "shufroot", "lex-v6", "lex-v3"]
HAD_TRIALS = {  # compare.py calls any other arm untuned
    "small en": ["bpe-trained", "best", "best-nodict", "morph-best", "morph", *OF_THE_STUDY],
    "small fi": ["bpe-trained", "best-nodict", "morph-best", "morph", "morph-shuf", "unigram", "morfessor"],
    "small ru": ["bpe-trained", "best-nodict", "morph-best", "morph", "morph-shuf", "unigram", "morfessor"],
    "small de": ["bpe-trained", "best-nodict", "morph-best", "morph"],
    "cpu en": ["bpe-trained", "best"],
    "tiny en": ["bpe-trained", "best"],
}


# ---- Tables ----


def free(cfg: Config, data: Data) -> Table:
    return free_embedding(data.tokenizer.vocab_size, cfg.n_embd)


def affine(cfg: Config, data: Data, mode: str = "affine", derivation: str = "", null: bool = False) -> Table:
    shuffle_seed = cfg.seed if null else None
    tokens = data.tokenizer.tokens
    return AffineEmbedding.from_vocab(tokens, data.forest, cfg.n_embd, cfg.rank, mode, shuffle_seed, derivation, False)


def factored(cfg: Config, data: Data, null: bool = False, without: tuple[str, ...] = ()) -> Table:
    shuffle_seed = cfg.seed if null else None
    return FactoredEmbedding.from_vocab(data.tokenizer.tokens, data.forest, cfg.n_embd, cfg.rank, shuffle_seed, without)


def from_bert(cfg: Config, data: Data, null: bool = False, frozen: bool = False) -> Table:
    table = free_embedding(data.tokenizer.vocab_size, cfg.n_embd).requires_grad_(not frozen)
    with torch.random.fork_rng(devices=[]):  # the same start, whether or not BERT has to be loaded
        prior = load_prior(cfg, data.tokenizer.tokens, data.splits["train"])
    plant(table.weight, prior, null)
    return table


# ---- Arms ----


class Arm(NamedTuple):
    tokenizer: str  # its kind, in tokenize_words.py
    table: Callable[[Config, Data], Table] = free
    forest: str = ""  # the dictionary that its tokens or its table need: v6 is inflection, and v3 adds derivation
    tuned: Mapping[str, Values] = MappingProxyType({})


ARMS = {
    "bpe": Arm("bpe"),
    "bpe-trained": Arm("bpe-trained", tuned=BASELINE),
    "free": Arm("word", tuned=FREE),
    "translate": Arm("word", partial(affine, mode="translate"), "v6", rates(0.5)),
    "linear": Arm("word", partial(affine, mode="linear"), "v6"),
    "affine": Arm("word", affine, "v6", AFFINE),
    "shufroot": Arm("word", partial(affine, null=True), "v6"),
    "lex-v6": Arm("lex-v6", free, "v6"),
    "lex-v3": Arm("lex-v3", free, "v3", rates(2)),
    "deriv-tr": Arm("word", partial(affine, derivation="translate"), "v3", AFFINE),
    "deriv-aff": Arm("word", partial(affine, derivation="affine"), "v3", AFFINE),
    "deriv-rot": Arm("word", partial(affine, derivation="rotate"), "v3", AFFINE),
    "deriv-shuf": Arm("word", partial(affine, derivation="affine", null=True), "v3", AFFINE),
    "proto": Arm("word", from_bert, tuned=FREE),
    "proto-shuf": Arm("word", partial(from_bert, null=True), tuned=FREE),
    "proto-frozen": Arm("word", partial(from_bert, frozen=True), tuned=FREE),
    "best": Arm("bpe-trained", factored, "v6", FACTORED),
    "best-shuf": Arm("bpe-trained", partial(factored, null=True), "v6", FACTORED),
    "best-nodict": Arm("bpe-trained", factored, "", FACTORED),
    "best-nospell": Arm("bpe-trained", partial(factored, without=("spelling",)), "v6", FACTORED),
    "best-noown": Arm("bpe-trained", partial(factored, without=("own",)), "v6", FACTORED),
    "best-noops": Arm("bpe-trained", partial(factored, without=("operators",)), "v6", FACTORED),
    "morph": Arm("morph", free, "v6", BASELINE | vocabs(fi=13000, ru=13000, de=13000, en=13000)),
    "morph-best": Arm("morph", factored, "v6", MORPH_FACTORED),
    "morph-nodict": Arm("morph", factored, "", FACTORED),
    "morph-shuf": Arm("morph-shuf", free, "v6", BASELINE | vocabs(fi=13000, ru=9000)),
    "unigram": Arm("unigram", tuned=BASELINE | vocabs(fi=13000)),
    "morfessor": Arm("morfessor", tuned=BASELINE),
}


def find(name: str) -> Arm:
    """An arm of a file starts from the baseline's tuned values. Finding it does not run the file."""
    path = split_settings(name)[0]
    if path.endswith(".py"):
        return Arm("own", own_table, tuned=BASELINE)
    if path.endswith(".json"):
        return Arm("json", tuned=BASELINE)
    require(name in ARMS, f"unknown --arm={name}; choose from {', '.join(ARMS)}, or a .py file or a tokenizer.json")
    return ARMS[name]


def tuned_values(preset: str, arm: str, language: str) -> Values:
    tuned = find(arm).tuned
    return tuned.get(preset, {}) | tuned.get(f"{preset} {language}", {})


def values(preset: str, arm: str, tflops: float | None = None, language: str = "en") -> Values:
    """What a preset gives an arm. With 16 times its budget, `small` is twice as wide and twice as deep."""
    require(preset in PRESETS, f"unknown --preset={preset}; choose from {', '.join(PRESETS)}")
    found = STUDY | PRESETS[preset] | tuned_values(preset, arm, language)
    if preset == "small" and tflops and found["tflops"] < tflops < math.inf:
        n_head = round(found["n_head"] * (tflops / found["tflops"]) ** 0.25)
        if n_head > found["n_head"]:  # the context doubles, and a step keeps its 2,048 tokens
            found |= dict(n_head=n_head, n_embd=32 * n_head, n_layer=2 * n_head, block_size=256, batch_size=8)
    return found


def tokenize(cfg: Config, splits: corpus.Splits, forest: forests.Forest, stored: Values | None = None) -> Data:
    """With the arm's tokenizer, or with one that a checkpoint has `stored`."""
    kind = find(cfg.arm).tokenizer
    if kind == "own" and not hasattr(run_file(cfg.arm), "tokenizer"):
        kind = "bpe-trained"
    seed = cfg.seed if kind == "morph-shuf" else 0
    key: list[object] = [cfg.vocab, forests.digest(forest) if kind in tokenize_words.FOREST_OF else None, seed]
    make = partial(tokenize_words.fit, kind, splits["train"], cfg.vocab, forest, seed)
    if stored:
        key, make = [stored], partial(tokenize_words.Tokenizer.from_json, stored)
    elif kind in ("own", "json"):
        key.append(digest(cfg.arm))
        make = partial(own_tokenizer, cfg.arm, splits["train"], cfg.vocab)
    folder = tokenize_words.cached(Path(cfg.cache), splits, kind, key, make)
    checksums = shards.verify(folder)
    streams = {split: shards.Stream(folder, split) for split in splits}
    del checksums["vocab.json"]
    return Data(splits, forest, tokenize_words.read(folder), streams, cli.digest(checksums))


def trunk_of(config: Values) -> GPTConfig:
    return GPTConfig(*[config[key] for key in ("n_layer", "n_head", "n_embd", "block_size", "trunk")])


def seeded_model(cfg: Config, make_table: Callable[[], Table]) -> GPT:
    """The table and the trunk are seeded apart, so that the arms of a seed share whatever they have in common."""
    torch.default_generator.manual_seed(2 * cfg.seed)
    table = make_table()
    torch.default_generator.manual_seed(2 * cfg.seed + 1)
    return GPT(trunk_of(vars(cfg)), table)


def build_model(cfg: Config, data: Data) -> GPT:
    return seeded_model(cfg, partial(find(cfg.arm).table, cfg, data))


# ---- Arms of the user's own: a Python file, or a tokenizer.json ----


def split_settings(arm: str) -> tuple[str, dict[str, str]]:
    """`mine.py:rank=8:size=3` is mine.py with two settings."""
    name, *settings = regex.split(r":(?=\w+=)", arm)
    return os.path.expanduser(name), dict(setting.split("=", 1) for setting in settings)


def read_own(path: str) -> str:
    require(Path(path).is_file(), f"no such file for an arm: {path}")
    with cli.blame(path):
        return Path(path).read_text(encoding="utf-8-sig")


def parse(path: str) -> ast.Module:
    with cli.blame(path):
        return ast.parse(read_own(path), path)


def take_flags(arm: str) -> tuple[str, list[str]]:
    """An arm with only those settings that are its file's constants, and the others as flags for train.py."""
    name, settings = split_settings(arm)
    constants = dict(cli.assignments(parse(name))) if name.endswith(".py") else {}
    flags = []
    for key, value in sorted(settings.items()):
        if key in constants:
            name += f":{key}={value}"
        else:
            known = key in PRESETS["study"] or key in ("language", "source", "dictionary")
            require(known, f"{arm}: {key} is neither a constant of the arm nor a flag that one arm may have alone")
            flags.append(f"--{key}={value}")
    return name, flags


def digest(arm: str) -> str | None:
    """Of an own arm: its settings, its file, and the files beside it that it imports."""
    if arm in ARMS:
        return None
    name, settings = split_settings(arm)
    paths = [Path(name)]
    for path in paths:  # grows as it goes
        for node in ast.walk(parse(str(path))) if path.suffix == ".py" else []:
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for module in [node.module or ""] if isinstance(node, ast.ImportFrom) else modules:
                stem = Path(name).parent / module.partition(".")[0]
                if module and not is_ours(stem):
                    found = [stem.with_suffix(".py"), *sorted(stem.glob("**/*.py"))]
                    paths += [file for file in found if file.is_file() and file not in paths]
    return cli.digest([settings, [read_own(str(path)) for path in paths]])


def is_ours(module: Path) -> bool:
    """An arm's file may stand in a clone, beside the scripts, and what it imports of those is not its own."""
    ours = "lexicon", "arms", "cli", "corpus", "forests", "model", "morph", "tokenize_words"
    return module.resolve().parent == Path(__file__).resolve().parent and module.name in ours


def setting_for(constant: ast.expr | None, text: str) -> ast.expr:
    """A setting is a Python literal, or else a string. It is a string too where the file's own value is one."""
    if not (isinstance(constant, ast.Constant) and isinstance(constant.value, str)):
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(text.capitalize() if text in ("true", "false") else text)
            return ast.parse(repr(value), mode="eval").body
    return ast.Constant(text)


def run_file(arm: str) -> ModuleType:
    """Run an arm's Python file, with the settings in place of its constants. Only a command line may lead here."""
    key = f"arm_{digest(arm)}"
    if key in sys.modules:
        return sys.modules[key]
    path, settings = split_settings(arm)
    tree = parse(path)
    for name, node in cli.assignments(tree):
        if name in settings:
            node.value = setting_for(node.value, settings[name])
    sys.path.append(str(Path(path).resolve().parent))  # for the files beside it, which never hide a package
    module = sys.modules[key] = ModuleType(key)
    module.__file__ = path
    try:
        with cli.blame(path):
            exec(compile(ast.fix_missing_locations(tree), path, "exec"), vars(module))
        defined = [name for name in ("tokenizer", "embedding") if callable(vars(module).get(name))]
        require(defined, f"{path} defines neither tokenizer(paragraphs, vocab_size) nor embedding(tokens, dim)")
    except InputError:
        del sys.modules[key]
        raise
    return module


def own_tokenizer(arm: str, text: corpus.Text, vocab_size: int) -> tokenize_words.Tokenizer:
    path = split_settings(arm)[0]
    with cli.blame(path):
        if path.endswith(".json"):
            return tokenize_words.Outside.wrap("json", path, tokenize_words.Document(read_own(path)))
        random.seed(0), np.random.seed(0), torch.manual_seed(0)  # so that it can be fitted again, to score other text
        made = run_file(arm).tokenizer(list(text), vocab_size)
    if type(made).__module__ == tokenize_words.__name__ and "encode" not in vars(
        made
    ):  # one of ours, which can be stored
        return made
    lacks = [name for name in ("encode", "decode", "tokens") if not hasattr(made, name)]
    require(not lacks, f"{path}: tokenizer() returned {type(made).__name__}, which lacks {', '.join(lacks)}")
    return tokenize_words.Outside.wrap("own", path, made)


def own_table(cfg: Config, data: Data) -> Table:
    with torch.random.fork_rng(devices=[]):  # the same start, whether or not the file has been run before
        make, path = getattr(run_file(cfg.arm), "embedding", None), split_settings(cfg.arm)[0]
    if not callable(make):
        return free(cfg, data)
    random.seed(cfg.seed), np.random.seed(cfg.seed % 2**32)
    with cli.blame(path):
        more = {"ids": data.streams["train"][:]} if "ids" in inspect.signature(make).parameters else {}
        table = make(list(data.tokenizer.tokens), cfg.n_embd, **more)
        kinds = "an nn.Embedding or a lexicon.ComputedEmbedding"
        require(isinstance(table, Table), f"{path}: embedding() returned {type(table).__name__}, not {kinds}")
        with torch.no_grad():
            rows = table.eval().table() if isinstance(table, ComputedEmbedding) else table.weight
            wanted = data.tokenizer.vocab_size, cfg.n_embd
            require(rows.shape == wanted, f"{path}: the table's shape is {list(rows.shape)}, not {list(wanted)}")
            require(rows.dtype == torch.float32, f"{path}: the table must be float32, not {rows.dtype}")
            table.num_embeddings, table.embedding_dim = wanted
            plain = torch.allclose(table(torch.arange(len(rows))), rows, atol=1e-6)
            require(plain, f"{path}: the model reads only the table, and forward() differs from it; define table()")
            if type(table) is nn.Embedding and abs(rows.std() - 1) < 0.02:
                rows.mul_(STD)  # torch's default start, which would handicap the arm
            elif rows.std() > 10 * STD:
                cli.hint(f"warning: {path}: the table starts at std {rows.std():.2f}, and the baseline's at {STD}")
    return table.train()


# ---- DistilBERT's vector of each word, from which the proto arms start ----

BERT = "distilbert/distilbert-base-uncased"
MOST, FEWEST = 16, 3  # sentences for one token
MAX_SENTENCE = 500  # characters, so that BERT's 512 pieces always suffice for Latin text; a longer sentence is cut
SENTENCE = regex.compile(rf"(?:.{{1,{MAX_SENTENCE}}}?(?:[.!?](?=\s)|$)|.{{1,{MAX_SENTENCE}}})")
BATCH = 32

Context = tuple[str, list[tuple[int, int, int]]]  # a sentence, and the (token, start, end) to read from it


def choose_contexts(paragraphs: Iterable[str], tokens: Sequence[str]) -> list[Context]:
    """Each token's first sentences. A single letter is a word too, but the other bytes are parts of characters."""
    index = {token: i for i, token in enumerate(tokens[:-1]) if i < 128 or i >= 256}
    split, seen, found = regex.compile(tokenize_words.PIECE).finditer, Counter[int](), []
    for paragraph in paragraphs:
        for sentence in SENTENCE.findall(paragraph):
            spans = {index[m[0]]: m.span() for m in split(sentence) if m[0] in index and seen[index[m[0]]] < MOST}
            seen.update(spans.keys())
            if spans:
                found.append((sentence, spans))
    contexts = [(text, [(i, a, b) for i, (a, b) in spans.items() if seen[i] >= FEWEST]) for text, spans in found]
    alone = [(token, [(i, 0, len(token))]) for token, i in index.items() if seen[i] < FEWEST]
    return [context for context in contexts if context[1]] + alone


def load_bert() -> tuple[Any, Any]:
    try:
        import transformers
    except ImportError as error:
        raise InputError("BERT's vectors need transformers; run pip install '.[experiments]'") from error
    transformers.logging.set_verbosity_error()
    names = "config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors"
    folder, *_ = (corpus.download(name, "the proto arms need it once", BERT).parent for name in names)
    return transformers.AutoTokenizer.from_pretrained(folder), transformers.AutoModel.from_pretrained(folder)


@torch.no_grad()
def read_vectors(contexts: list[Context], device: torch.device) -> Iterator[tuple[int, torch.Tensor]]:
    """(token, its vector in one sentence). A token that BERT has no piece for, such as white space, yields none."""
    tokenizer, bert = load_bert()
    bert.to(device).eval()
    contexts = sorted(contexts, key=lambda context: len(context[0]))  # so that a batch has little padding
    for first in tqdm(range(0, len(contexts), BATCH), desc="BERT", leave=False):
        batch = contexts[first : first + BATCH]
        options = dict(padding=True, truncation=True, return_offsets_mapping=True, return_tensors="pt")
        encoded = tokenizer([sentence for sentence, _ in batch], **options)
        states = bert(encoded["input_ids"].to(device), encoded["attention_mask"].to(device))[0]
        for (_, spans), state, offsets in zip(batch, states.float().cpu(), encoded["offset_mapping"], strict=True):
            for token, start, end in spans:
                if (pieces := (offsets[:, 0] < end) & (offsets[:, 1] > start)).any():
                    yield token, state[pieces].mean(0)


def load_prior(cfg: Config, tokens: Sequence[str], text: corpus.Text) -> torch.Tensor:
    """The mean of each token's vectors, or zero where it has none. They are kept under --cache."""
    path = Path(cfg.cache, f"bert-{cli.digest([tokens, text.sha256])[:16]}.npz")
    if not path.exists():
        sums: dict[int, torch.Tensor] = {}
        counts: Counter[int] = Counter()
        for token, vector in read_vectors(choose_contexts(text, tokens), hardware.pick_device(cfg.device)):
            sums[token] = sums.get(token, 0) + vector
            counts[token] += 1
        vectors = torch.zeros(len(tokens), len(vector))
        vectors[list(sums)] = torch.stack([total / counts[token] for token, total in sums.items()])
        with cli.atomic(path) as file:
            np.savez(file, vectors=vectors.numpy())
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as arrays:
            return torch.from_numpy(arrays["vectors"])
    except Exception as error:  # as in a checkpoint, a bad byte can fail in many ways
        raise InputError(f"{path} is damaged ({type(error).__name__}); delete it, and it is made again") from error


@torch.no_grad()
def plant(table: torch.Tensor, prior: torch.Tensor, shuffled: bool) -> None:
    """Give each row that has a prior its leading principal components, as loud as the random rows that they replace."""
    rows, width = prior.any(1).nonzero()[:, 0], table.shape[1]
    centred = (prior[rows] - prior[rows].mean(0)).double()
    axes = torch.linalg.eigh(centred.T @ centred).eigenvectors.flip(1)[:, :width]
    axes = axes * axes.gather(0, axes.abs().argmax(0)[None]).sign()  # an axis's sign differs between machines
    turn = torch.linalg.qr(torch.randn(width, axes.shape[1], dtype=torch.double)).Q  # or a few columns would be loud
    vectors = centred @ axes @ turn.T
    if shuffled:  # each takes the vector of the next in a random ring, so none keeps its own
        ring = torch.randperm(len(rows))
        rows, vectors = rows[ring], vectors[ring.roll(1)]
    table[rows] = (STD * vectors / vectors.std()).to(table.dtype)
