"""The arms, as rows. An arm is a tokenizer, a function that builds its table, and the dictionary that they need."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lexicon import presets
from lexicon.cli import InputError, require
from lexicon.model import GPT, AffineEmbedding, FactoredEmbedding, free_embedding
from lexicon.settings import Config
from lexicon.tokenizer.analysed import parts_from
from lexicon.tokenizer.dataset import Data
from lexicon.tokenizer.tokens import LEX
from lexicon.training import arm_checks, arm_file, bert_prior
from lexicon.training.arm_file import ArmFile, Table
from lexicon.training.flops import trunk_of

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


def analysed(cfg: Config, data: Data) -> Table:
    more = parts_from(data.forest, data.tokenizer)
    return FactoredEmbedding.from_vocab(data.tokenizer.tokens, {}, cfg.n_embd, cfg.rank, more=more)


def from_bert(cfg: Config, data: Data, null: bool = False, frozen: bool = False) -> Table:
    table = free_embedding(data.tokenizer.vocab_size, cfg.n_embd).requires_grad_(not frozen)
    with torch.random.fork_rng(devices=[]):  # the same start, whether or not BERT has to be loaded
        prior = bert_prior.load_prior(data.tokenizer.tokens, data.splits["train"], Path(cfg.cache), cfg.device)
    bert_prior.plant(table.weight, prior, null)
    return table


def from_file(cfg: Config, data: Data, file: ArmFile) -> Table:
    return file.table(data.tokenizer.tokens, cfg.n_embd, data.streams["train"], cfg.seed)


# ---- Arms ----


class Arm(NamedTuple):
    tokenizer: str  # a kind in fitting.py, or own or json for that of `file`
    table: Callable[[Config, Data], Table] = free
    forest: str = ""  # the dictionary that its tokens or its table need: v6 is inflection, and v3 adds derivation
    like: str = ""  # the arm whose tuned values it has, where tuned.csv gives it none of its own
    file: ArmFile | None = None

    @property
    def model_file(self) -> str:
        """The path of the user's file, if that defines the model."""
        return self.file.path if self.file and self.file.model else ""


ARMS = {
    "bpe": Arm("bpe"),
    "bpe-trained": Arm("bpe-trained"),
    "free": Arm("word"),
    "translate": Arm("word", partial(affine, mode="translate"), "v6"),
    "linear": Arm("word", partial(affine, mode="linear"), "v6"),
    "affine": Arm("word", affine, "v6"),
    "shufroot": Arm("word", partial(affine, null=True), "v6"),
    "lex-v6": Arm("lex-v6", free, "v6"),
    "lex-v3": Arm("lex-v3", free, "v3"),
    "deriv-tr": Arm("word", partial(affine, derivation="translate"), "v3", like="affine"),
    "deriv-aff": Arm("word", partial(affine, derivation="affine"), "v3", like="affine"),
    "deriv-rot": Arm("word", partial(affine, derivation="rotate"), "v3", like="affine"),
    "deriv-shuf": Arm("word", partial(affine, derivation="affine", null=True), "v3", like="affine"),
    "proto": Arm("word", from_bert, like="free"),
    "proto-shuf": Arm("word", partial(from_bert, null=True), like="free"),
    "proto-frozen": Arm("word", partial(from_bert, frozen=True), like="free"),
    "best": Arm("bpe-trained", factored, "v6", like="best-nodict"),
    "best-shuf": Arm("bpe-trained", partial(factored, null=True), "v6", like="best"),
    "best-nodict": Arm("bpe-trained", factored),
    "best-nospell": Arm("bpe-trained", partial(factored, without=("spelling",)), "v6", like="best"),
    "best-noown": Arm("bpe-trained", partial(factored, without=("own",)), "v6", like="best"),
    "best-noops": Arm("bpe-trained", partial(factored, without=("operators",)), "v6", like="best"),
    "gguf": Arm("gguf", factored, like="best-nodict"),
    "morph": Arm("morph", free, "v6", like="bpe-trained"),
    "morph-best": Arm("morph", factored, "v6", like="best-nodict"),
    "morph-nodict": Arm("morph", factored, like="best-nodict"),
    "morph-shuf": Arm("morph-shuf", free, "v6", like="bpe-trained"),
    "portable": Arm("portable", like="bpe-trained"),
    "portable-best": Arm("portable", factored, like="best-nodict"),
    "portable-cuts": Arm("portable-cuts", factored, like="portable-best"),
    "portable-morph": Arm("portable-morph", analysed, "v6", like="portable-best"),
    "unigram": Arm("unigram", like="bpe-trained"),
    "morfessor": Arm("morfessor", like="bpe-trained"),
}
OF_A_DICTIONARY = {"language", "source", "dictionary"}  # the flags that choose one
OF_A_FILE = Arm("bpe-trained", like="bpe-trained")  # what a user's file leaves out, unless it has a BASE


def row(name: str) -> Arm:
    """What is known of an arm without opening a file, so a stored result may ask for it."""
    if arm_file.is_file(name):
        return OF_A_FILE
    require(name in ARMS, f"unknown --arm={name}; choose from {', '.join(ARMS)}, or a .py file or a tokenizer.json")
    return ARMS[name]


def base_of(name: str) -> str:
    """The arm that fills in what a user's file leaves out, if the file names one."""
    base = arm_file.base_of(name) if arm_file.is_file(name) else ""
    require(not base or base in ARMS, f"{name}: unknown BASE {base!r}; choose from {', '.join(ARMS)}")
    return base


def stands_for(config: Mapping[str, Any]) -> str:
    """The name under which a run's arm has its dictionary and its tuned values."""
    return config.get("base") or config["arm"]


def kin(name: str) -> list[str]:
    """The arms whose tuned values an arm has: the furthest first, and itself last."""
    like = row(name).like
    return [*kin(like), name] if like else [name]


def sizes_of(name: str) -> presets.Sizes:
    """How an arm's vocabulary and decay follow the text."""
    if row(name).tokenizer in ("word", *LEX):
        return presets.WORDS
    return presets.SHARED if "best-nodict" in kin(name) else presets.FREE


def unused_flags(name: str) -> set[str]:
    """The flags that do nothing for an arm."""
    name = base_of(name) or name
    arm = row(name)
    table = getattr(arm.table, "func", arm.table)
    has_rank = table in (affine, factored, analysed) and name not in ("translate", "best-noops")
    unused = set() if has_rank else {"rank"}
    unused |= set() if arm.forest else OF_A_DICTIONARY
    return unused | ({"vocab"} if name.endswith(".json") else set())


def take_settings(arm: str) -> tuple[str, list[str]]:
    """`best:rank=8` is the arm `best`, and a flag for it alone. A setting that would do nothing is a mistake."""
    name, flags = arm_file.take_flags(arm)
    for key in unused_flags(name) & arm_file.split_settings(arm)[1].keys() - arm_file.split_settings(name)[1].keys():
        raise InputError(f"{key} has no effect on {name}; leave that setting out")
    return name, flags


def resolve(name: str) -> Arm:
    """The arm that a command line names. This runs a user's file."""
    arm = row(base_of(name) or name)
    if name in ARMS:
        return arm
    file = arm_file.load(name)
    tokenizer = "json" if file.document else "own" if file.tokenizer else arm.tokenizer
    return arm._replace(
        tokenizer=tokenizer, table=partial(from_file, file=file) if file.embedding else arm.table, file=file
    )


def seeded_model(cfg: Config, make_table: Callable[[], Table], make_gpt: Callable[..., GPT] = GPT) -> GPT:
    """The table and the trunk are seeded apart, so that the arms of a seed share whatever they have in common."""
    torch.default_generator.manual_seed(2 * cfg.seed)
    table = make_table()
    torch.default_generator.manual_seed(2 * cfg.seed + 1)
    return make_gpt(trunk_of(cfg), table)


def build_model(arm: Arm, cfg: Config, data: Data) -> GPT:
    if not (arm.file and arm.file.model):
        return seeded_model(cfg, partial(arm.table, cfg, data))
    model = seeded_model(cfg, partial(arm.table, cfg, data), partial(arm.file.gpt, seed=cfg.seed))
    arm_checks.admit(model, cfg, data, arm.file.path)
    return model
