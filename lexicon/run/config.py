"""The config of a run: the defaults, then the preset, then what follows from the text, then the user's flags."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args, get_type_hints

from lexicon import auto, cli, hardware, presets, settings
from lexicon.cli import require
from lexicon.corpus import Text
from lexicon.flags import Option, parse_flags
from lexicon.run import arms, checkpoint, inherit, origins, runs
from lexicon.settings import DECAYS, DEFAULTS, FLAGS, INPUT, LENGTHS, PLACE, Config, Values
from lexicon.training import flops

SHAPE = "n_layer", "n_head", "n_embd", "block_size"
KINDS = {name: (get_args(kind) or [kind])[0] for name, kind in get_type_hints(Config).items()}  # `int | None` is int

Script = Mapping[str, Any]  # the globals() of train.py


# ---- Before the text is read ----


def read_flags(script: Script, argv: Sequence[str] | None) -> Values:
    """What the user chose: the script's constants that differ from the defaults, and the flags."""
    options = [Option(name, KINDS[name], DEFAULTS[name], help_of(name)) for name in FLAGS]
    edited = [f"--{name}={script[name]}" for name in FLAGS if script.get(name) not in (None, DEFAULTS[name])]
    given = parse_flags(script["__doc__"], options, edited) | parse_flags(script["__doc__"], options, argv)
    if "arm" in given:  # best:rank=8
        given["arm"], arm_flags = arms.take_settings(given["arm"])
        given |= parse_flags(script["__doc__"], options, arm_flags)
    return given


def help_of(name: str) -> str:
    flag = FLAGS[name]
    return f"{', '.join(flag.choices)}: {flag.help}" if flag.choices else flag.help


def configure(script: Script, argv: Sequence[str] | None) -> Config:
    """The values that are left to the text are marked so, and `for_text` and `for_tokens` go on to set them."""
    given = read_flags(script, argv)
    if "minutes" in given and not given.get("resume"):
        require(not given.keys() & {*LENGTHS, "spend"}, "--minutes chooses the run's length, so give no other")
    cfg = settle(given)
    if cfg.resume:
        cfg = resumed(cfg, given)
    settings.check(cfg)
    for name in sorted(given.keys() & unused(cfg)):
        cli.hint(f"warning: --{name} has no effect on this run of {cfg.arm}")
    return cfg


def at_budget(cfg: Config, tflops: float) -> Config:
    """The config that the same flags would have given beside this --tflops."""
    given = {name: getattr(cfg, name) for name in FLAGS if cfg.by(name) == "flag" and name not in LENGTHS}
    return settle(given | {"tflops": tflops})


def settle(given: Values) -> Config:
    if not given.get("init"):
        return with_flags(preset_for(given), given)
    if given.get("resume") and given.get("out"):  # which has all that it needs, even if the first run is gone
        return with_flags(preset_for(given), given)
    given, kept = inherit.values(given)
    cfg = with_flags(preset_for(given), given)
    return cfg.with_values("init", **{name: value for name, value in kept.items() if name not in given})


def preset_for(given: Values) -> Config:
    """The preset's values for the arm."""
    preset = given.get("preset", "tiny" if given.get("data") == "demo" else "study")
    arm = str(given.get("arm", "portable-best" if preset == "auto" else DEFAULTS["arm"]))
    on_a_gpu = preset == "auto" and hardware.pick_device((DEFAULTS | given)["device"]).type == "cuda"
    cfg = Config(arm=arm, preset=preset, base=arms.base_of(arm))
    may_grow = not given.keys() & {"n_embd", "n_head", "steps"}
    cfg = cfg.with_values("preset", **presets.values(preset, given.get("tflops") if may_grow else None, on_a_gpu))
    return cfg.with_values("arm", **presets.tuned_values(preset, arms.kin(cfg.base or arm)))


def with_flags(usual: Config, given: Values) -> Config:
    cfg, lengths = usual, given.keys() & LENGTHS
    if given.get("schedule", usual.schedule) == "constant":
        lengths.discard("passes")
    if lengths:  # the user's length replaces the preset's, in whatever unit
        cfg = cfg.with_values("flag", steps=None, tflops=None)

    of_the_text = ["vocab", *DECAYS] if usual.preset in presets.FOLLOW_THE_TEXT else []
    of_the_text += [*auto.OF_THE_TEXT, *auto.OF_THE_PASSES] if usual.preset == "auto" else []
    cfg = replace(cfg, chosen_by=cfg.chosen_by | dict.fromkeys(of_the_text, "text"))
    if given.keys() & DECAYS:  # giving either leaves the other at the preset's value
        cfg = cfg.with_values("flag", weight_decay=usual.weight_decay, repeat_decay=usual.repeat_decay)
    cfg = tidy(cfg.with_values("flag", **given))

    before, after = settings.method_of(vars(tidy(usual))), settings.method_of(vars(cfg))
    changed = [name for name in after if name in given and (name in of_the_text or before[name] != after[name])]
    return replace(cfg, departures=[name for name in changed if after[name] is not None])


def tidy(cfg: Config) -> Config:
    return replace(cfg, table_lr=cfg.table_lr or cfg.lr, **settings.unused_lengths(vars(cfg)))


def resumed(cfg: Config, given: Values) -> Config:
    """The run's own config. A flag that differs from it is kept, so that the run can refuse it."""
    folder = Path(cfg.out or runs.find_run(cfg))
    advice = "leave out --resume to start a run"
    require((folder / checkpoint.NAME).exists(), f"nothing to resume: {folder} has no {checkpoint.NAME}; {advice}")
    saved = origins.config_of(checkpoint.load(folder)[0]["config"])
    named = saved.arm in arms.ARMS or "arm" in given
    require(named, f"the run's arm is a file, which is used only if you name it: add --arm={saved.arm}")
    for name, flag in FLAGS.items():
        if flag.role == PLACE and name not in ("dtype", "micro_batch"):  # those two change the rounding
            saved = saved.with_values(cfg.by(name), **{name: getattr(cfg, name)})
    return tidy(replace(replace(saved, **given), out=str(folder)))


def unused(cfg: Config) -> set[str]:
    """The flags that this run's other flags leave without effect."""
    found = {"negatives"} if cfg.schedule == "constant" else {"warmup", "eval_every", "patience"}
    found |= settings.unused_lengths(vars(cfg)).keys()
    if cfg.optimizer != "muon":
        found |= {"muon_lr", "even_units"}
    return found | (arms.unused_flags(cfg.arm) - arms.OF_A_DICTIONARY)  # a comparison gives those to all its arms


def is_plain(cfg: Config) -> bool:
    """Whether the user has left the preset's method as it is, and reads the corpus as usual."""
    inputs = [name for name, flag in FLAGS.items() if flag.role == INPUT and name != "data"]
    return set(cfg.departures) <= {"seed"} and all(getattr(cfg, name) == DEFAULTS[name] for name in inputs)


# ---- What follows from the text ----


def for_text(cfg: Config, text: Text) -> Config:
    """The budget, the batch and the vocabulary that suit a training text of this size, unless the user has chosen."""
    if cfg.preset == "auto" and not cfg.resume:
        return auto_for_text(cfg, text)
    if cfg.resume or cfg.preset not in presets.FOLLOW_THE_TEXT:
        return cfg
    chars = text.chars
    cfg, most = within_reach(cfg, chars)
    size = presets.batch_for(cfg.batch_size, cfg.block_size, chars)
    if cfg.by("batch_size") != "flag" and size != cfg.batch_size:
        cfg = cfg.with_values("text", batch_size=size)
    if cfg.by("vocab") == "text":
        sizes, n_tokens = sizes_of(cfg), math.ceil(chars / presets.CHARS_PER_TOKEN)
        vocab = presets.vocab_for(sizes, chars, cfg.tflops)
        passes = flops.rough_passes(replace(cfg, spend=most), vocab, n_tokens)  # a --spend of the user's sets no size
        cfg = replace(cfg, vocab=presets.vocab_for(sizes, chars, cfg.tflops, passes, alphabet_of(text)))
    return cfg.with_values("text", spend=most) if most and not cfg.spend else cfg


def alphabet_of(text: Text) -> int:
    """The characters that take several bytes, which a small vocabulary must make room for."""
    letters = set().union(*text) if text.chars < presets.SMALL_TEXT else set()
    return sum(not letter.isascii() for letter in letters)


def auto_for_text(cfg: Config, text: Text) -> Config:
    asked, most = cfg.tflops or presets.AUTO["tflops"], auto.most_tflops(text.chars)
    values = auto.shape_for(min(asked, most))
    values["vocab"] = auto.vocab_for(sizes_of(cfg), text.chars, min(asked, most), alphabet_of(text))
    if cfg.by("n_embd") == "flag":
        values["n_head"] = cfg.n_embd // 32 if cfg.n_embd % 32 == 0 else 1
    if cfg.by("block_size") in ("flag", "init"):  # a step keeps its tokens
        values["batch_size"] = max(values["batch_size"] * values["block_size"] // cfg.block_size, 2)
    cfg = left_to_the_text(cfg, values)
    rates = {name: getattr(cfg, name) * auto.rate_share(cfg.n_embd) for name in ("lr", "table_lr", "muon_lr")}
    cfg = left_to_the_text(cfg, {name: presets.rounded(rate) for name, rate in rates.items()})
    settings.check(cfg)
    return cfg.with_values("text", spend=most) if cfg.tflops and asked > most and not cfg.spend else cfg


def left_to_the_text(cfg: Config, values: Values) -> Config:
    open_to_it = [name for name in values if cfg.by(name) not in ("flag", "init")]
    return cfg.with_values("text", **{name: values[name] for name in open_to_it})


def within_reach(cfg: Config, chars: int) -> tuple[Config, float | None]:
    """The TFLOPs that the text can use, if the budget is more. Then the model grows only as far as those allow."""
    most, asked = presets.most_tflops(chars), cfg.tflops
    if not asked or cfg.schedule == "constant":
        return cfg, None
    if asked > most and cfg.by("n_embd") == cfg.by("n_head") == "preset":
        usual = presets.values(cfg.preset, most)
        grown = [name for name in (*SHAPE, "batch_size") if getattr(cfg, name) != usual[name]]
        cfg = cfg.with_values("text", **{name: usual[name] for name in grown if cfg.by(name) != "flag"})
    reshaped = any(name in cfg.departures or cfg.by(name) == "init" for name in SHAPE)
    if cfg.preset == "large" or reshaped:  # which makes a pass dearer, or cheaper
        small = Config(**presets.SMALL)
        ratio = flops.flops_per_token(flops.trunk_of(cfg), 1000) / flops.flops_per_token(flops.trunk_of(small), 1000)
        most = presets.rounded(most * ratio)
    return cfg, most if asked > most else None


def for_tokens(cfg: Config, vocab_size: int, n_tokens: int) -> Config:
    """The regularisation, which depends on the passes, and so on the tokens."""
    if cfg.resume or (cfg.preset != "auto" and cfg.by("weight_decay") != "text"):
        return cfg
    passes = flops.rough_passes(cfg, vocab_size, n_tokens)
    if cfg.preset == "auto":
        return left_to_the_text(cfg, auto.for_passes(sizes_of(cfg), cfg.n_embd, passes, n_tokens / cfg.batch_tokens))
    decay = presets.decay_for(sizes_of(cfg), n_tokens / cfg.batch_tokens, passes)
    return replace(cfg, weight_decay=decay, repeat_decay=0.0)


def sizes_of(cfg: Config) -> presets.Sizes:
    return arms.sizes_of(cfg.base or cfg.arm)
