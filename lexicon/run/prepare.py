"""From a config to what its run trains on: the dictionary and the tokens, all kept under --cache."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from lexicon import corpus, hardware
from lexicon.cli import require
from lexicon.forest.build import choose_forest
from lexicon.forest.format import report_coverage
from lexicon.hardware import Machine
from lexicon.run import arms, config, inherit, migrate
from lexicon.run.arms import Arm
from lexicon.settings import Config
from lexicon.tokenizer import baselines, dataset
from lexicon.tokenizer.dataset import Data


def load_splits(cfg: Config) -> corpus.Splits:
    return corpus.load(cfg.data, cfg.paras, cfg.language, cfg.hold_out)


def load_data(cfg: Config) -> tuple[Config, Data]:
    """For a script that trains in a way of its own."""
    return prepare(cfg, arms.resolve(cfg.arm), load_splits(cfg))


def prepare(cfg: Config, arm: Arm, splits: corpus.Splits) -> tuple[Config, Data]:
    """The config with the values that follow the text, and the data."""
    cfg = config.for_text(cfg, splits["train"])
    if cfg.init:
        data = inherit.data_of(cfg, arm, splits)
        return config.for_tokens(cfg, data.tokenizer.vocab_size, len(data.streams["train"])), data
    cache, forest = Path(cfg.cache), {}
    if arm.forest:
        forest = choose_forest(arm.forest, splits, cfg.dictionary, cfg.language, cfg.source, cache)
    if cfg.resume and (stored := migrate.data_of_run(cfg, arm.tokenizer, splits, forest)):
        return cfg, stored
    if arm.file and arm.tokenizer in ("own", "json"):
        make = partial(arm.file.fit, splits["train"], cfg.vocab)
        data = dataset.cached(arm.tokenizer, [cfg.vocab, arm.file.digest], make, splits, forest, cache)
    else:
        data = dataset.tokenize(arm.tokenizer, splits, cfg.vocab, forest, cfg.seed, cache)

    # The rule knows only a text's length. If it has few words, a BPE of that size ends in rare merges.
    if arm.tokenizer == "bpe-trained" and cfg.by("vocab") == "text" and not cfg.resume:
        size = baselines.size_without_rare(data.tokenizer, splits["train"], config.sizes_of(cfg).fewest_uses)
        if size < data.tokenizer.vocab_size:
            cfg, data = replace(cfg, vocab=size), dataset.tokenize(arm.tokenizer, splits, size, forest, cfg.seed, cache)
    return config.for_tokens(cfg, data.tokenizer.vocab_size, len(data.streams["train"])), data


def check_size(cfg: Config, data: Data, machine: Machine) -> None:
    require(machine.world <= cfg.batch_size, f"{machine.world} processes need a --batch_size of at least that")
    n_tokens = len(data.streams["train"])
    short = f"the training text is too short: {n_tokens} tokens for a context of {cfg.block_size}"
    require(n_tokens > cfg.block_size, f"{short}; add text or lower --block_size")
    parameters = cfg.n_embd * (12 * cfg.n_layer * cfg.n_embd + data.tokenizer.vocab_size)
    needed = 16 * parameters  # in fp32: a weight, its gradient, and two moments
    large = f"the model needs over {needed / 1e9:,.0f} GB, more than this device's memory"
    require(needed < hardware.memory(machine.device), f"{large}; lower --n_embd, --n_layer or --vocab")


def describe_dictionary(cfg: Config, data: Data) -> str:
    name = cfg.dictionary or data.forest.get("source") or "our English dictionary"
    return report_coverage(data.forest, data.splits["train"], name)


def describe_stop(cfg: Config, data: Data) -> str:
    """Why a run stops short of its budget."""
    cause = f"more would only learn its {data.splits['train'].chars:,} characters by heart"
    return f"this text gets {cfg.spend:g} of the {cfg.tflops:g} TFLOPs, since {cause}; --spend overrides that"
