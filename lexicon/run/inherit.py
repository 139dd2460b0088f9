"""--init: what a run takes over from a finished one."""

from functools import partial
from pathlib import Path
from typing import Any

from lexicon import cli, corpus
from lexicon.cli import require
from lexicon.corpus import leaks
from lexicon.files import digest_of
from lexicon.forest.build import choose_forest
from lexicon.forest.format import Forest
from lexicon.model import GPT
from lexicon.run import arms, checkpoint, finished, migrate, origins
from lexicon.run.arms import Arm
from lexicon.settings import Config, Values
from lexicon.tokenizer import dataset
from lexicon.tokenizer.tokens import Tokenizer

KEPT = "vocab", "rank", "trunk", "n_layer", "n_head", "n_embd", "block_size"  # by which the weights fit
MOST_SEEN = 0.02  # of a held-out split's characters may be in sentences that the first run has read

Meta = dict[str, Any]


def meta_of(folder: str) -> Meta:
    meta = checkpoint.load(Path(folder))[0]
    advice = f"train.py --resume --out={folder} finishes it"
    require(meta["progress"]["done"], f"the run in {folder} is unfinished; {advice}")
    return meta


def values(given: Values) -> tuple[Values, Values]:
    """The flags with the first run's arm and preset, and the values that the run must keep."""
    first, folder = origins.config_of(meta_of(given["init"])["config"]), given["init"]
    is_ours = first.arm in arms.ARMS
    require(is_ours or "arm" in given, f"that run's arm is a file, used only if you name it: add --arm={first.arm}")
    kept = {name: getattr(first, name) for name in KEPT}
    for name, value in (kept | ({"arm": first.arm} if is_ours else {})).items():
        require(given.get(name, value) == value, f"the run in {folder} has --{name}={value}, and --init keeps that")
    require(not given.keys() & {"source", "dictionary"}, f"--init keeps the dictionary of the run in {folder}")
    return {"arm": first.arm, "preset": first.preset} | given, kept | ({"copy": first.copy} if first.copy else {})


def records(cfg: Config) -> Meta:
    """For a run's meta: the hash of the run that it starts from, and `first`, the one that made its tokenizer."""
    if not cfg.init:
        return {"init": None}
    if cfg.resume:
        meta = checkpoint.load(Path(cfg.out))[0]
        return {key: meta.get(key) for key in ("init", "first")}
    meta = meta_of(cfg.init)
    config = meta["config"] | {"data": finished.find_corpus(meta, Path(cfg.init))}
    made = {"config": config} | {key: meta[key] for key in ("corpus", "dictionary", "tokenizer")}
    return {"init": digest_of([meta["corpus"], meta["progress"]["best"]]), "first": meta.get("first") or made}


def forest_of(first: Meta, arm: Arm, cache: Path) -> Forest:
    """The dictionary that the table was built from. One from an analyser needs the first run's text again."""
    config = first["config"]
    splits = finished.corpus_of_run(first)
    forest = choose_forest(arm.forest, splits, config["dictionary"], config["language"], config["source"], cache)
    if not migrate.is_of_run(forest, first):
        forest = migrate.forest_of_run(first, config | {"cache": cache}, splits["train"]) or {}
    changed = f"the first run's dictionary cannot be made again; restore its text, {config['data']}, and its analyser"
    require(forest, changed)
    return forest


def data_of(cfg: Config, arm: Arm, splits: corpus.Splits) -> dataset.Data:
    """The new text in the first run's tokens."""
    first, cache = records(cfg)["first"], Path(cfg.cache)
    require(first, f"the run in {cfg.out} did not begin with --init; leave that out")
    if not cfg.resume:
        refuse_seen(splits, cfg.init)
        same_file = not arm.file or arm.file.digest == meta_of(cfg.init).get("arm")
        require(same_file, f"{cfg.arm} is not what the run in {cfg.init} began with; restore that")
    forest = forest_of(first, arm, cache) if arm.forest else {}
    make = partial(Tokenizer.from_json, first["tokenizer"])
    if arm.file and arm.tokenizer == "own":
        make = partial(finished.fit_again, first, arm.file)  # type: ignore[arg-type]
    return dataset.cached(arm.tokenizer, first["tokenizer"], make, splits, forest, cache)


def fingerprints(folder: str) -> leaks.Hashes:
    """Of all the text that a run's model has been trained on."""
    meta = meta_of(folder)
    meta["config"]["data"] = finished.find_corpus(meta, Path(folder))
    return finished.trained_on(Path(folder), meta)


def refuse_seen(splits: corpus.Splits, folder: str) -> None:
    for name in "valid", "test":
        sizes = leaks.sizes_of_copies(splits[name], fingerprints(folder))
        sizes = sizes[sizes > corpus.SHORT_LINE]
        share = sizes.sum() / splits[name].chars
        seen = f"the run in {folder} was trained on {len(sizes):,} paragraphs of the {name} split ({share:.1%} of it)"
        require(share <= MOST_SEEN, f"{seen}; give --data only the new text, or a folder with splits that it never saw")
        if len(sizes):
            cli.hint(f"warning: {seen}")


def load_weights(model: GPT, folder: str) -> None:
    """A copy head that only one of the two has is left out, or starts anew."""
    weights = checkpoint.load(Path(folder), "model")[1][0]
    own = {name: value for name, value in model.state_dict().items() if name.startswith("copy_head.")}
    kept = {name: value for name, value in weights.items() if name in own or not name.startswith("copy_head.")}
    kept.pop("copy_head._extra_state", None)  # its memory is this run's --copy
    checkpoint.restore(model, own | kept)
