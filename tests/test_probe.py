"""probe.py, and Hugging Face folders in it and in evaluate.py."""

import gzip
import json
from pathlib import Path

import pytest
import torch
import transformers
from conftest import CPU, SHARED, result_in, write_lines

from lexicon import cli, evaluate, export, probe
from lexicon.corpus import minimal_pairs
from lexicon.run import finished
from lexicon.training import scoring

PAIRS = [('The "cats", sleep.', "The cats sleeps."), ("Кошки спят.", "Кошки спит.")]
LAYOUTS = {
    "blimp.jsonl": [json.dumps({"sentence_good": a, "sentence_bad": b, "UID": "x"}) for a, b in PAIRS],
    "rublimp.csv": [
        "id,source_sentence,target_sentence",
        '1,"The ""cats"", sleep.",The cats sleeps.',
        "2,{},{}".format(*PAIRS[1]),
    ],
    "clams.txt": [line for a, b in PAIRS for line in (f"True\t{a}", f"False\t{b}")],
    "data.tsv": ["sen\tverb\twrong_sen", *(f"{a}\tx\t{b}" for a, b in PAIRS)],
}


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hf")
    export.main([str(run), f"--out={folder}"])
    return str(folder)


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_reads_the_same_however_it_is_saved(name):
    Path(name).write_bytes("\r\n\r\n".join(LAYOUTS[name]).encode("utf-8-sig"))
    assert minimal_pairs.read(name) == {name: PAIRS}


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["True\ta", "True\tb"], "line 2"),
        (["True\ta"], "no False line"),
        (['{"good": "a"}'], "expected the fields"),
        (["sen\twrong_sen", "a\t"], "a sentence is missing"),
        ([], "no pairs"),
    ],
)
def test_a_faulty_file_of_pairs_is_refused(lines, cause):
    with pytest.raises(cli.InputError, match=cause):
        minimal_pairs.read(str(write_lines(Path("pairs.txt"), lines)))


@pytest.mark.skipif(not (SHARED / "grammar").exists(), reason="needs the sets of minimal pairs")
@pytest.mark.parametrize(("name", "files"), [("blimp", 67), ("rublimp", 45)])
def test_the_public_sets_are_read_whole(name, files):
    assert [len(found) for found in minimal_pairs.read(str(SHARED / "grammar" / name)).values()] == [1000] * files


def test_log_probabilities_are_transformers_and_a_long_sentence_is_scored_whole(run, exported, prose):
    model, tokenizer, _ = finished.load_model(run)
    short, long = [line[:30] for line in prose[:20]], " ".join(prose[:9])
    ours = probe.log_probabilities(model, tokenizer, [*short, long])
    theirs = transformers.pipeline("text-generation", exported, device="cpu")
    for sentence in short:
        ids = theirs.tokenizer(f"\n{sentence}\n", return_tensors="pt").input_ids
        assert ours[sentence] == pytest.approx(-theirs.model(ids, labels=ids).loss.item() * (ids.numel() - 1), abs=1e-3)
    ids = torch.tensor(tokenizer.encode_paragraph(long)).numpy()
    assert len(ids) > 64 and -ours[long] / 0.693147 == pytest.approx(scoring.total_bits(model, ids, 799, CPU), rel=1e-4)


def test_accuracy_is_by_file_and_in_all_a_tie_counts_half_and_an_export_agrees(run, exported, capsys):
    write_lines(Path("pairs/a.txt"), ["True\tthe", "False\tthe \x01\x02\x03"] * 1000)
    write_lines(Path("pairs/b.txt"), ["True\tsame", "False\tsame"] * 1000)
    for folder in run, exported:
        probe.main([str(folder), "--pairs=pairs"])
        lines = capsys.readouterr().out.splitlines()
        assert [line.split()[0] for line in lines[:2]] == ["1.0000", "0.5000"] and lines[
            2
        ] == "accuracy 0.7500  pairs 2,000"


def test_an_export_scores_as_its_run_does(run, exported, data, capsys):
    evaluate.main([exported, f"--data={data}"])
    assert capsys.readouterr().out.split()[-3] == f"{result_in(run)['bits_per_char']:.4f}"


def test_a_model_that_sees_the_future_is_refused(exported, data):
    sizes = dict(vocab_size=800, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, initializer_range=1.0)
    transformers.BertForMaskedLM(transformers.BertConfig(**sizes)).save_pretrained("bert")
    transformers.AutoTokenizer.from_pretrained(exported).save_pretrained("bert")
    with pytest.raises(cli.InputError, match="not causal"):
        evaluate.main(["bert", f"--data={data}"])


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_file_of_pairs_and_its_compressed_copy_are_read_once(name):
    path = write_lines(Path("pairs", name), LAYOUTS[name])
    Path(f"{path}.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert minimal_pairs.read("pairs") == {name: PAIRS}
