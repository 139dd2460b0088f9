"""What each release promised: its names, its flags, and the files that it wrote (see release/*/write.py)."""

import importlib
import inspect
import json
import lzma
import shutil
from pathlib import Path

import pytest
import report
import sweep
import tokenizers
import torch
import transformers
from conftest import ROOT, result_in
from torch.testing import assert_close

import lexicon
from lexicon import compare, evaluate, export, sample, tokenize_words, train
from lexicon.flags import constants_and_flags
from lexicon.forest import format as forests
from lexicon.tokenizer import dataset, shards

pytestmark = pytest.mark.usefixtures("whole_forest")

RELEASES = ROOT / "tests" / "release"
PINS = {path.parent.name: json.loads(path.read_text()) for path in sorted(RELEASES.glob("*/pins.json"))}
RUNS = [(release, name) for release, pins in PINS.items() for name in pins["runs"]]
SCRIPTS = [(release, name) for release, pins in PINS.items() for name in pins["flags"] if name != "savings"]
NEW_DEFAULTS = {("0.2.0", "compare"): {"arms"}, ("0.2.0", "plan"): {"questions", "languages"}}  # those still mean all
AS_RELEASED = ["--hold_out=end", "--decay_gains=true"]  # the changelog's flags for the earlier runs
NO_EXPORT = "lex-v6", "unigram", "own", "own-model"
ARGUMENTS = {  # a later release may add arguments with defaults after these
    "AffineEmbedding.from_vocab": "tokens forest dim rank mode shuffle_seed derivation verbose",
    "AffineEmbedding.table": "self",
    "AffineEmbedding.fold": "self",
    "FactoredEmbedding.from_vocab": "tokens forest dim rank shuffle_seed without",
    "FactoredEmbedding.table": "self",
    "FactoredEmbedding.fold": "self",
    "TiedHead": "embedding",
    "GPTConfig": "n_layer n_head n_embd block_size trunk",
    "GPT": "config embedding",
    "GPT.forward": "self ids targets",
    "GPT.fold": "self",
    "load_dictionary": "",
    "load": "folder arm",
    "attach": "model tokens forest rank",
    "parameter_groups": "model lr",
    "fold": "model",
    "ComputedEmbedding.vector_parameters": "self",
    "Morph.fit": "paragraphs forest max_slots keep shuffle_seed",
    "Morph.split": "self text",
    "Morph.join": "self text",
    "Morph.save": "self path",
    "Morph.load": "path",
    "tokenize_words.fit": "kind paragraphs vocab_size dictionary seed",
    "corpus.load": "data paras language",
}


def unpack(release):
    """Put a release's files in the working folder, where its user has them."""
    shutil.copytree(RELEASES / release, ".", dirs_exist_ok=True)
    return PINS[release]


def released(name):
    return result_in(f"finished/{name}")["bits_per_char"]


def sizes_of(name):
    """Those that a small text got."""
    config = result_in(f"finished/{name}")["config"]
    return [f"--{key}={config[key]}" for key in ["batch_size", *(config.get("from_text") or [])]]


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


@pytest.mark.parametrize(("release", "script"), SCRIPTS)
def test_a_script_keeps_its_flags_and_their_defaults(release, script):
    module = importlib.import_module(f"lexicon.{script}" if (ROOT / f"{script}.py").exists() else script)
    defaults, pinned = constants_and_flags(vars(module), [])[0], PINS[release]["flags"][script]
    assert {key for key in pinned if defaults[key] != pinned[key]} == NEW_DEFAULTS.get((release, script), set())


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_finished_run_scores_and_samples_as_it_did(release, name, capsys):
    pin = unpack(release)["runs"][name]
    arm = pin["argv"][0]
    evaluate.main([f"finished/{name}", arm])
    assert float(capsys.readouterr().out.split()[-3]) == pytest.approx(released(name), abs=1e-4)
    sample.main([f"finished/{name}", arm, "--prompt=The", "--tokens=8", "--temperature=0"])
    assert capsys.readouterr().out == pin["sample"]


@pytest.mark.parametrize(("release", "name"), [run for run in RUNS if run[1] not in NO_EXPORT])
@pytest.mark.parametrize("state", ["finished", "half"])
def test_a_run_exports_with_its_logits(release, name, state):
    unpack(release)
    export.main([f"{state}/{name}", "--out=hf"])
    ours, ids = lexicon.load(f"{state}/{name}")[0], torch.arange(300, 316)[None]
    assert_close(transformers.AutoModelForCausalLM.from_pretrained("hf")(ids).logits, ours(ids))


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_half_done_run_scores_and_resumes_to_the_released_score(release, name, capsys):
    arm = unpack(release)["runs"][name]["argv"][0]
    evaluate.main([f"half/{name}", arm])
    assert float(capsys.readouterr().out.split()[-3]) > released(name)
    result = train.main([f"--out=half/{name}", arm, "--resume", "--device=cpu", "--dtype=fp32"])
    assert result["bits_per_char"] == pytest.approx(released(name), abs=1e-5)


@pytest.mark.parametrize("name", ["portable-best", "single-file"])
def test_a_half_done_run_is_found_by_the_command_that_began_it(name):
    argv = unpack("0.3.0")["runs"][name]["argv"]
    shutil.copytree(f"half/{name}", f"runs/{argv[0].removeprefix('--arm=')}-small-1-seed0-000000")
    assert train.main([*argv, "--resume"])["bits_per_char"] == pytest.approx(released(name), abs=1e-5)


# The others get other tokens today: words with an apostrophe are read whole, and the portable marks have changed.
@pytest.mark.parametrize(
    ("release", "name"), [run for run in RUNS if not run[1].startswith(("morph", "affine-source", "portable"))]
)
def test_the_same_seed_gives_the_released_score(release, name):
    result = train.main([*unpack(release)["runs"][name]["argv"], *AS_RELEASED, *sizes_of(name)])
    assert result["bits_per_char"] == pytest.approx(released(name), abs=1e-5)


def test_released_shards_decode_and_are_written_again_byte_for_byte():
    unpack("0.1.0")
    shards.verify(Path("shards"))
    ids = [i for split in ("train", "valid", "test") for i in shards.Stream(Path("shards"), split)[:].tolist()]
    assert dataset.read(Path("shards")).decode(ids) == Path("text.txt").read_text(encoding="utf-8")
    tokenize_words.main(["--data=text.txt", "--tokenizer=bpe-trained", "--vocab=400", "--hold_out=end", "--out=again"])
    assert shards.checksums(Path("again")) == shards.checksums(Path("shards"))


def test_released_uint32_shards_decode_and_are_written_again_byte_for_byte():
    texts, folder = unpack("0.2.0")["uint32"], Path("uint32")
    (folder / "vocab.json").write_bytes(lzma.decompress((folder / "vocab.json.xz").read_bytes()))
    tokenizer = dataset.read(folder)
    for split, (text,) in texts.items():
        ids = shards.Stream(folder, split)[:].tolist()
        assert max(ids) > 2**16 and tokenizer.decode(ids) == text + "\n"
    dataset.write(Path("again"), texts, tokenizer)
    assert shards.checksums(Path("again")) == shards.verify(folder)


def test_a_released_morph_file_splits_and_joins_as_it_did():
    splits, morph = unpack("0.2.0")["split"], lexicon.Morph.load("morph.json")
    assert {text: morph.split(text) for text in splits} == splits
    assert [morph.join(split) for split in splits.values()] == list(splits)


def test_a_released_portable_tokenizer_keeps_its_ids_and_its_text():
    pins = unpack("0.3.0")
    saved, of_run = tokenizers.Tokenizer.from_file("tokenizer.json"), lexicon.load("finished/portable-best")[1]
    for form in saved, lexicon.for_tokenizers_1(saved):
        assert {text: form.encode(text).ids for text in pins["ids"]} == pins["ids"]
    for text, ids in pins["ids of portable-best"].items():
        assert of_run.encode(text) == ids and of_run.decode(ids) == text


def test_a_released_portable_run_exports_with_its_ids():
    pins = unpack("0.3.0")["ids of portable-best"]
    export.main(["finished/portable-best", "--out=hf"])
    theirs, ours = transformers.AutoTokenizer.from_pretrained("hf"), lexicon.load("finished/portable-best")[1]
    text = "\n".join(pins) + "\n"
    ids = [i for line in text.split("\n")[:-1] for i in ours.encode_paragraph(line)]
    assert theirs.encode(text) == ids and theirs.decode(ids) == text


def test_a_released_dictionary_opens_whole():
    unpack("0.2.0")
    stored = json.loads(Path("forest.json").read_text())
    assert forests.load_forest("forest.json") == stored and stored["language"] == "en"


def flatten(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, inner in items for key, leaf in flatten(inner, (*path, name)).items()}


def test_compare_json_keeps_its_keys_and_its_figures(in_process):
    compare.main([*unpack("0.2.0")["compare"], *AS_RELEASED, "--batch_size=16"])
    then, now = (flatten(json.loads(Path(folder, "compare.json").read_text())) for folder in (".", "runs/compare"))
    assert now.keys() >= then.keys()
    figures = {
        key: value for key, value in then.items() if isinstance(value, float) and not {"seconds", "curve"} & {*key}
    }
    assert {key: now[key] for key in figures} == pytest.approx(figures, abs=1e-3)


def test_a_sweep_and_the_report_read_the_results_that_a_released_sweep_stored(in_process):
    sweep.main([*unpack("0.2.0")["sweep"], *AS_RELEASED, "--batch_size=16", "--out=results"])
    assert not in_process
    report.main(["--results=results", "--out=page.md"])
    assert "| `best` - `bpe-trained` | +0.0127 | 1 |" in Path("page.md").read_text(encoding="utf-8")
