"""What commit 9f694fe released: its names, its flags, and the files that it wrote (see release/write.py)."""

import importlib
import inspect
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from conftest import ROOT
from torch.testing import assert_close

import checkpoint
import cli
import evaluate
import export
import lexicon
import sample
import shards
import tokenize_words
import train

RELEASE = ROOT / "tests" / "release"
PINS = json.loads((RELEASE / "pins.json").read_text())
ARGUMENTS = {  # a later release may add arguments with defaults after these
    "AffineEmbedding.from_vocab": "tokens forest dim rank mode shuffle_seed derivation verbose",
    "AffineEmbedding.table": "self",
    "AffineEmbedding.fold": "self",
    "FactoredEmbedding.from_vocab": "tokens forest dim rank shuffle_seed without",
    "FactoredEmbedding.table": "self",
    "FactoredEmbedding.fold": "self",
    "TiedHead": "embedding",
    "GPTConfig": "n_layer n_head n_embd block_size",
    "GPT": "config embedding",
    "GPT.forward": "self ids targets",
    "GPT.fold": "self",
    "load_dictionary": "",
}


@pytest.fixture(autouse=True)
def a_users_folder(elsewhere):
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)


def released(arm):
    return json.loads(Path("finished", arm, "result.json").read_text())


def takes(function, names):
    parameters = list(inspect.signature(function).parameters.values())
    first, added = parameters[: len(names)], parameters[len(names) :]
    return [p.name for p in first] == names and all(p.default is not p.empty for p in added)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_documented_name_takes_its_arguments(name):
    found = lexicon
    for part in name.split("."):
        found = getattr(found, part)
    assert takes(found, ARGUMENTS[name].split())


def test_fit_takes_its_arguments():
    assert takes(tokenize_words.fit, ["kind", "paragraphs", "vocab_size", "dictionary"])


@pytest.mark.parametrize("script", PINS["flags"])
def test_a_script_keeps_its_flags_and_their_defaults(script):
    defaults, _ = cli.flags(vars(importlib.import_module(script)), [])
    assert defaults.items() >= PINS["flags"][script].items()


@pytest.mark.parametrize("flags", PINS["names"])
def test_a_run_keeps_its_name(flags):
    cfg = train.configure(["--data=text.txt", *flags.split()])
    assert checkpoint.name_run(cfg, train.load_data(cfg)) == PINS["names"][flags]


@pytest.mark.parametrize("arm", PINS["runs"])
def test_a_finished_run_scores_and_samples_as_it_did(arm, capsys):
    evaluate.main([f"finished/{arm}"])
    assert float(capsys.readouterr().out.split()[-3]) == pytest.approx(released(arm)["bits_per_char"], abs=1e-4)
    sample.main([f"finished/{arm}", "--prompt=The", "--tokens=8", "--temperature=0"])
    assert capsys.readouterr().out == PINS["runs"][arm]["sample"]


@pytest.mark.parametrize("arm", [arm for arm in PINS["runs"] if arm != "lex-v6"])
@pytest.mark.parametrize("state", ["finished", "half"])
def test_a_run_exports_with_its_logits(arm, state):
    export.main([f"{state}/{arm}", "--out=hf"])
    ours, ids = checkpoint.load_model(f"{state}/{arm}")[0], torch.arange(300, 316)[None]
    assert_close(transformers.AutoModelForCausalLM.from_pretrained("hf")(ids).logits, ours(ids))


@pytest.mark.parametrize("arm", PINS["runs"])
def test_a_half_done_run_scores_samples_and_resumes_to_the_released_score(arm, capsys):
    evaluate.main([f"half/{arm}"])
    assert float(capsys.readouterr().out.split()[-3]) > released(arm)["bits_per_char"]
    sample.main([f"half/{arm}", "--prompt=The", "--tokens=8"])
    assert capsys.readouterr().out.startswith("The")
    result = train.main([f"--out=half/{arm}", "--resume", "--device=cpu", "--dtype=fp32"])
    assert result["bits_per_char"] == pytest.approx(released(arm)["bits_per_char"], abs=1e-5)


@pytest.mark.parametrize("arm", PINS["runs"])
def test_the_same_seed_gives_the_released_score(arm):
    result = train.main(PINS["runs"][arm]["argv"])
    assert result["bits_per_char"] == pytest.approx(released(arm)["bits_per_char"], abs=1e-5)


def test_released_shards_decode_and_are_written_again_byte_for_byte():
    shards.verify(Path("shards"))
    tokenizer = tokenize_words.Tokenizer.from_json(json.loads(Path("shards/vocab.json").read_text()))
    ids = [i for split in ("train", "valid", "test") for i in shards.Stream(Path("shards"), split)[:].tolist()]
    assert tokenizer.decode(ids) == Path("text.txt").read_text(encoding="utf-8")
    tokenize_words.main(["--data=text.txt", "--tokenizer=bpe-trained", "--vocab=400", "--out=again"])
    assert shards.checksums(Path("again")) == shards.checksums(Path("shards"))
