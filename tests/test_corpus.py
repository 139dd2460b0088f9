import gzip
import json
import lzma

import huggingface_hub.constants
import pyarrow
import pyarrow.parquet
import pytest
from conftest import AWKWARD, script, write_lines

import cli
import corpus

LINES = [f"Paragraph {i}." for i in range(97)] + AWKWARD
TEXT = "\n".join(LINES) + "\n"
JSONL = "".join(json.dumps({"id": 1, "text": line}, ensure_ascii=False) + "\n" for line in LINES)


def parquet(**columns):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table(columns), sink)
    return sink.getvalue().to_pybytes()


SAME_TEXT = {
    "plain.txt": TEXT.encode(),
    "windows.txt": TEXT.replace("\n", " \r\n\r\n").encode("utf-8-sig"),
    "no_last_newline.txt": TEXT[:-1].encode(),
    "a.txt.gz": gzip.compress(TEXT.encode()),
    "a.txt.xz": lzma.compress(TEXT.encode()),
    "a.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "one_record.jsonl": json.dumps({"text": TEXT.replace("\n", "\r\n")}).encode(),
    "a.parquet": parquet(text=[*LINES, None, ""]),
}
BAD = {
    "empty.txt": (b" \n\n", "is empty"),
    "short.txt": (b"one\ntwo\n", "too short"),
    "latin1.txt": ("café\n".encode("latin-1") * 50, "not UTF-8"),
    "utf16.txt": (("text\n" * 50).encode("utf-16-le"), "UTF-16"),
    "no_text.jsonl": (b'{"text": "a"}\n{"body": "b"}\n', 'line 2.*"text"'),
    "number.jsonl": (b'{"text": 1}\n', 'line 1.*"text"'),
    "no_text.parquet": (parquet(body=LINES), 'no "text" column'),
    "cut.parquet": (parquet(text=LINES)[:-20], "Parquet"),
    "cut.txt.gz": (gzip.compress(TEXT.encode())[:-20], "whole"),
    "long.txt": (b"a" * (corpus.MAX_PARAGRAPH + 1), "limit of 500,000"),
    "long.jsonl": (json.dumps({"text": "a" * (corpus.MAX_PARAGRAPH + 1)}).encode(), "limit of 500,000"),
}


def paragraphs(*args):
    return {split: list(text) for split, text in corpus.load(*args).items()}


@pytest.mark.parametrize("name", SAME_TEXT)
def test_every_way_to_save_a_text_reads_the_same(tmp_path, name):
    (tmp_path / name).write_bytes(SAME_TEXT[name])
    assert paragraphs(name) == {"train": LINES[:90], "valid": LINES[90:95], "test": LINES[95:]}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_corpus_is_refused_with_its_cause(tmp_path, name):
    (tmp_path / name).write_bytes(BAD[name][0])
    with pytest.raises(cli.InputError, match=BAD[name][1]):
        corpus.load(name)


def test_held_out_text_is_capped_and_does_not_depend_on_paras(tmp_path, capsys):
    lines = [str(i) for i in range(30_000)]
    write_lines(tmp_path / "a.txt", lines)
    assert paragraphs("a.txt", 3) == {"train": lines[:3], "valid": lines[-2000:-1000], "test": lines[-1000:]}
    assert paragraphs("a.txt", 50_000)["train"] == lines[:-2000]
    assert "only 28,000" in capsys.readouterr().err


@pytest.mark.parametrize("valid", ["valid.txt", "val.txt", "wiki.validation.raw", "dev/a.txt"])
def test_a_folder_brings_its_own_splits(tmp_path, valid):
    for name, line in {"train.txt": "a", valid: "b", "test.txt": "c", "README.md": "d", ".test.swp": "e"}.items():
        write_lines(tmp_path / "data" / name, [line])
    assert paragraphs("data") == {"train": ["a"], "valid": ["b"], "test": ["c"]}


def test_any_other_folder_is_one_text_in_order_of_name(tmp_path):
    write_lines(tmp_path / "data" / "b.txt", LINES[50:])
    write_lines(tmp_path / "data" / "a.txt", LINES[:50])
    assert paragraphs("data") == {"train": LINES[:90], "valid": LINES[90:95], "test": LINES[95:]}


def test_no_line_of_the_demo_leaks_into_its_held_out_text():
    lines = [line.strip() for split in paragraphs("demo").values() for line in split]
    assert len(set(lines)) == len(lines) > 3000


def test_text_is_not_read_in_the_locales_encoding(tmp_path):
    write_lines(tmp_path / "a.txt", ["żółć żółć"] * 40)
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert script("tokenize_words.py", "--data=a.txt", "--out=shards", env=ascii_locale).returncode == 0
    assert "żółć".encode().decode("latin-1") in json.loads((tmp_path / "shards/vocab.json").read_bytes())["pieces"]


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    revision = "b08601e04326c79dfdd32d625aee71d232d685c3"
    return tmp_path / "hub/datasets--Salesforce--wikitext/snapshots" / revision / "wikitext-103-raw-v1"


def test_wikitext_is_read_from_the_hubs_cache_and_filtered_as_in_the_study(hub_cache, offline):
    hub_cache.mkdir(parents=True)
    names = ["train-00000-of-00002", "train-00001-of-00002", "validation-00000-of-00001", "test-00000-of-00001"]
    for letter, name in zip("abcd", names, strict=True):
        rows = ["", f" = {'Heading ' * 30}= \n", f" {'x' * 197} \n", f" {letter * 198} \n"]  # 200, then 201 long
        (hub_cache / f"{name}.parquet").write_bytes(parquet(text=rows))
    a, b, c, d = (" " + letter * 198 for letter in "abcd")
    assert paragraphs("wikitext") == {"train": [a, b], "valid": [c], "test": [d]}
    (hub_cache / f"{names[1]}.parquet").unlink()  # a small rung does not need the second file
    assert paragraphs("wikitext", 1)["train"] == [a]
    assert not offline


def test_unreachable_wikitext_names_the_other_corpora(hub_cache, offline):
    with pytest.raises(cli.InputError, match=r"--data=demo.*--data=PATH"):
        corpus.load("wikitext")
    assert len(offline) <= 2  # no long series of retries
