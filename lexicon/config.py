"""train.py's constants, its preset and its flags -> the checked config of one run."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lexicon import arms, bpe, checkpoint, cli, fitting, optim, presets, runs
from lexicon.cli import Config, require
from lexicon.corpus import Text
from lexicon.dataset import Data
from lexicon.presets import STUDY, Values

LENGTHS = "steps", "tflops", "passes"  # the first that has a value sets a run's length
DECAYS = "weight_decay", "repeat_decay"  # giving either leaves the other at the preset's value
CHOICES = {"trunk": ("gpt2", "modern"), "optimizer": ("adamw", "muon"), "windows": optim.WINDOWS}
CHOICES |= {"schedule": optim.SCHEDULES}
MAY_BE_ZERO = {"seed", "repeat_decay", "table_lr", "weight_decay", "grad_clip", "warmup", "micro_batch", "save_every"}
MAY_BE_ZERO |= {"negatives"}


def read_flags(script: Mapping[str, Any], argv: Sequence[str] | None) -> tuple[Values, Values]:
    """The constants, and what the user chose: constants that no longer have the study's values, and the flags."""
    shipped = STUDY | {"preset": "study", "arm": "affine", "dtype": "auto", "compile": False}
    kinds = {key: type(value) for key, value in shipped.items() if value is not None} | {"tflops": float}
    constants, given = cli.flags(script, argv, kinds=kinds)
    chosen = {key: constants[key] for key in shipped if constants[key] != shipped[key]} | given
    if "arm" in chosen:  # best:rank=8
        chosen["arm"], own_flags = arms.take_settings(chosen["arm"])
        chosen |= cli.flags(script, own_flags, kinds=kinds)[1]
    return constants, chosen


def configure(script: Mapping[str, Any], argv: Sequence[str] | None) -> Config:
    """The constants, under the preset's values for the arm, under the run to resume, under the user's choices."""
    constants, chosen = read_flags(script, argv)
    wanted: Values = constants | {"compile": None} | chosen
    wanted["base"] = arms.base_of(wanted["arm"])
    if "preset" not in chosen and wanted["data"] == "demo":
        wanted["preset"] = "tiny"
    budget = None if chosen.keys() & {"n_embd", "n_head", "steps"} else chosen.get("tflops")  # which may set the shape
    values = wanted | presets.values(wanted["preset"], arms.kin(arms.stands_for(wanted)), budget)
    if chosen.keys() & LENGTHS:  # a length that the user chose replaces the preset's, in whatever unit
        values |= {"steps": None, "tflops": None}
    cfg = Config(**values | chosen)
    cfg.table_lr = cfg.table_lr or cfg.lr
    cfg.from_text = []  # the values that `choose_vocab` and `choose_decay` go on to set
    if cfg.preset in presets.FOLLOW_THE_TEXT:
        cfg.from_text += [] if "vocab" in chosen else ["vocab"]
        cfg.from_text += [] if chosen.keys() & DECAYS else DECAYS
    if cfg.resume:
        cfg = resumed(cfg, chosen)
    check(cfg)
    for key in sorted(chosen.keys() & unused(cfg)):
        cli.hint(f"warning: --{key} has no effect on this run of {cfg.arm}")
    return cfg


def choose_vocab(cfg: Config, text: Text) -> None:
    """Unless the user has: the value that was tuned on this very text, or else the one that suits its size."""
    if not cfg.resume and "vocab" in cfg.from_text:
        tuned = tuned_on(cfg, text)
        cfg.vocab = tuned["vocab"] if tuned else vocab_by_rule(cfg, text.chars)


def vocab_by_rule(cfg: Config, chars: int) -> int:
    sizes, budget = sizes_of(cfg), None if cfg.steps else cfg.tflops
    n_tokens = math.ceil(chars / presets.CHARS_PER_TOKEN)
    passes = optim.rough_passes(cfg, presets.vocab_for(sizes, chars, budget), n_tokens)
    return presets.vocab_for(sizes, chars, budget, passes)


def vocab_without_rare(cfg: Config, data: Data) -> int:
    """The rule knows only a text's length. If it has few words, a BPE of that size ends in rare merges."""
    text = data.splits["train"]
    by_rule = not cfg.resume and "vocab" in cfg.from_text and not tuned_on(cfg, text)
    if by_rule and data.tokenizer.kind == "bpe-trained":
        return bpe.size_without_rare(data.tokenizer, text, sizes_of(cfg).fewest_uses)
    return data.tokenizer.vocab_size


def choose_decay(cfg: Config, data: Data) -> None:
    """As `choose_vocab`. It depends on the passes, and so on the tokens."""
    if not cfg.resume and "weight_decay" in cfg.from_text:
        n_tokens = len(data.streams["train"])
        passes = optim.rough_passes(cfg, data.tokenizer.vocab_size, n_tokens)
        decay = presets.decay_for(sizes_of(cfg), n_tokens / (cfg.batch_size * cfg.block_size), passes)
        values = tuned_on(cfg, data.splits["train"]) or {"weight_decay": decay, "repeat_decay": 0.0}
        cfg.weight_decay, cfg.repeat_decay = values["weight_decay"], values["repeat_decay"]


def sizes_of(cfg: Config) -> presets.Sizes:
    return arms.sizes_of(arms.stands_for(vars(cfg)))


def tuned_on(cfg: Config, text: Text) -> Values | None:
    corpus = presets.known_corpus(vars(cfg), text.sha256)
    return presets.values(cfg.preset, arms.kin(arms.stands_for(vars(cfg))), corpus=corpus) if corpus else None


def resumed(cfg: Config, chosen: Values) -> Config:
    folder = Path(cfg.out or runs.find_run(cfg))
    advice = "leave out --resume to start a run"
    require((folder / checkpoint.NAME).exists(), f"nothing to resume: {folder} has no {checkpoint.NAME}; {advice}")
    saved = checkpoint.load(folder)[0]["config"]
    named = saved["arm"] in arms.ARMS or "arm" in chosen
    require(named, f"the run's arm is a file, which is used only if you name it: add --arm={saved['arm']}")
    forgotten = runs.FREE_ON_RESUME - {"dtype", "micro_batch"}  # those two change the rounding
    kept = {key: value for key, value in saved.items() if key not in forgotten}
    cfg = Config(**vars(cfg) | kept | chosen | {"out": str(folder)})
    cfg.table_lr = cfg.table_lr or cfg.lr
    cfg.from_text = saved.get("from_text")  # None for a run from before values followed the text
    return cfg


def check(cfg: Config) -> None:
    for key, choices in CHOICES.items():
        require(vars(cfg)[key] in choices, f"unknown --{key}={vars(cfg)[key]}; choose from {', '.join(choices)}")
    for key, value in vars(cfg).items():
        if type(value) in (int, float):
            require(abs(value) < 2**62, f"--{key} must be a finite number, and less than 2^62")
            if key in MAY_BE_ZERO:
                require(value >= 0, f"--{key} must be 0 or more")
            elif key in checkpoint.IMPLIED or key in STUDY or key == "paras":
                require(value > 0, f"--{key} must be above 0")
    require(cfg.negatives != 1, "--negatives must be 0, or 2 or more")
    require(cfg.beta2 < 1, "--beta2 must be less than 1")
    fitting.check_size(cfg.vocab)
    require(cfg.n_embd % cfg.n_head == 0, f"--n_embd={cfg.n_embd} must be a multiple of --n_head={cfg.n_head}")
    even_heads = cfg.n_embd // cfg.n_head % 2 == 0
    require(even_heads or cfg.trunk == "gpt2", "rotary positions need heads of even width; change --n_embd or --n_head")


def unused(cfg: Config) -> set[str]:
    """The flags that this run's other flags leave without effect."""
    found = {"passes", "negatives"} if cfg.schedule == "constant" else {"warmup", "eval_every", "patience"}
    if cfg.steps:
        found |= {"tflops", "passes"}
    if cfg.tflops:
        found.add("passes")
    if cfg.optimizer != "muon":
        found.add("muon_lr")
    return found | (arms.unused_flags(cfg.arm) - arms.OF_A_DICTIONARY)  # a comparison gives those to all its arms
