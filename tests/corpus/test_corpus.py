import bz2
import csv
import gzip
import html
import io
import json
import lzma
import random
from itertools import accumulate, chain
from pathlib import Path

import huggingface_hub.constants
import pyarrow
import pyarrow.parquet
import pytest
from conftest import AWKWARD, script, write_lines

from lexicon import cli, corpus
from lexicon.corpus import downloads, minimal_pairs, readers

LINES = [f"Paragraph {i}." for i in range(97)] + AWKWARD
TEXT = "\n".join(LINES) + "\n"
JSONL = "".join(json.dumps({"id": 1, "text": line}, ensure_ascii=False) + "\n" for line in LINES)


def parquet(**columns):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table(columns), sink)
    return sink.getvalue().to_pybytes()


def table(delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([["id", "text"], *enumerate(LINES)])
    return text.getvalue().encode("utf-8-sig")


SAME_TEXT = {
    "a.txt.bz2": bz2.compress(TEXT.encode()),
    "a.txt.zst": pyarrow.compress(TEXT.encode(), "zstd", asbytes=True),
    "a.jl": (JSONL + '{"text": null}\n').encode(),
    "array.json": json.dumps([{"text": line} for line in LINES], indent=1).encode(),
    "a.csv": table(","),
    "a.tsv": table("\t"),
    "a.conllu": "".join(f"# sent_id = 1\n# text = {line}\n1\tx\tx\n\n" for line in LINES).encode(),
    "wiki_00": f'<doc id="1" title="A">\n{html.escape(TEXT, quote=False)}</doc>\n'.encode(),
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
    "nul.txt": (b"a\nb\0\n", "line 2: a NUL"),
    "a.zip": (b"PK", "archive"),
    "a.html": (b"<p>text</p>\n" * 50, "is HTML"),
    "page": (b"<!DOCTYPE html>\n" * 50, "is HTML"),
    "no_text.csv": (b"id,body\n1,a\n", 'CSV with no "text" column'),
    "comma.csv": (b"id,text,\n1,Hello, world\n", "line 2: 3 CSV cells under a header of 2.*Hello"),
    "short.csv": (b",text\n1\n", "line 2: 1 CSV cells"),
    "broken.jsonl": (b'{"text": "a"}\n{"text": \n', "line 2: not valid JSON"),
    "lfs.txt": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
    "empty.txt": (b" \n\n", "is empty"),
    "short.txt": (b"one\ntwo\n", "too short"),
    "latin1.txt": ("café\n".encode("latin-1") * 50, "not UTF-8"),
    "utf16.txt": (("text\n" * 50).encode("utf-16-le"), "UTF-16"),
    "no_text.jsonl": (b'{"text": "a"}\n{"body": "b"}\n', 'line 2.*"text"'),
    "number.jsonl": (b'{"text": 1}\n', 'line 1.*"text"'),
    "no_text.parquet": (parquet(body=LINES), 'no "text" column'),
    "cut.parquet": (parquet(text=LINES)[:-20], "Parquet"),
    "cut.txt.gz": (gzip.compress(TEXT.encode())[:-20], "whole"),
    "long.txt": (b"a" * (readers.MAX_PARAGRAPH + 1), "limit of 500,000"),
    "long.jsonl": (json.dumps({"text": "a" * (readers.MAX_PARAGRAPH + 1)}).encode(), "limit of 500,000"),
}


def paragraphs(*args):
    return {split: list(text) for split, text in corpus.load(*args).items()}


def splits_of(lines):
    """As a plain file of these lines is split."""
    return paragraphs(str(write_lines(Path("runs/clean.txt"), lines)))


@pytest.mark.parametrize("name", SAME_TEXT)
def test_every_way_to_save_a_text_reads_the_same(tmp_path, name):
    (tmp_path / name).write_bytes(SAME_TEXT[name])
    assert paragraphs(name) == splits_of(LINES)


@pytest.mark.parametrize("name", BAD)
def test_a_bad_corpus_is_refused_with_its_cause(tmp_path, name):
    (tmp_path / name).write_bytes(BAD[name][0])
    with pytest.raises(cli.InputError, match=BAD[name][1]):
        corpus.load(name)


def test_held_out_text_is_capped_and_does_not_depend_on_paras(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(corpus, "MOST_CHARS", 6000)
    write_lines(tmp_path / "a.txt", [f"{i:05}" for i in range(30_000)])
    whole = paragraphs("a.txt", 50_000)
    assert list(map(len, whole.values())) == [28_000, 1000, 1000] and "only 28,000" in capsys.readouterr().err
    assert paragraphs("a.txt", 3) == whole | {"train": whole["train"][:3]}


@pytest.mark.parametrize("order", ["mixed", "short first", "long first"])
@pytest.mark.parametrize("seed", range(5))
def test_each_part_of_a_file_has_its_share_of_the_held_out_characters(order, seed):
    rng = random.Random(seed)
    lengths = [int(rng.lognormvariate(4, 1)) for _ in range(rng.randint(3000, 6000))]
    lengths = lengths if order == "mixed" else sorted(lengths, reverse=order == "long first")
    lines = [f"{i} {'a' * length}." for i, length in enumerate(lengths)]
    starts, found = list(accumulate((len(line) + 1 for line in lines), initial=0)), splits_of(lines)
    assert sorted(chain(*found.values())) == sorted(lines)
    for name in "valid", "test":
        by_quarter = [0] * 4
        for line in found[name]:
            by_quarter[4 * starts[int(line.split()[0])] // starts[-1]] += (len(line) + 1) / starts[-1]
        assert sum(by_quarter) == pytest.approx(0.05, abs=0.01) and by_quarter == pytest.approx([0.0125] * 4, abs=0.009)


def test_a_book_is_not_tested_on_its_licence():
    found = splits_of([f"Luku {i}: " + "sana " * 40 for i in range(1000)] + [f"Licence {i}. " * 6 for i in range(250)])
    for name in "valid", "test":
        assert sum(len(line) for line in found[name] if "Licence" in line) < 0.15 * len("".join(found[name]))


@pytest.mark.parametrize("seed", range(20))
def test_twenty_paragraphs_are_enough(seed):
    rng = random.Random(seed)
    found = splits_of([f"{i} " + "a" * rng.randint(20, 400) for i in range(20)])
    assert len(found["train"]) >= 14 and found["valid"] and found["test"]


def test_the_end_of_a_file_is_held_out_on_request():
    write_lines(Path("a.txt"), LINES)
    assert paragraphs("a.txt", None, "en", "end") == {"train": LINES[:90], "valid": LINES[90:95], "test": LINES[95:]}


@pytest.mark.parametrize("valid", ["valid.txt", "val.txt", "wiki.validation.raw", "dev/a.txt"])
def test_a_folder_brings_its_own_splits(tmp_path, valid):
    for name, line in {"train.txt": "a", valid: "b", "test.txt": "c", "README.md": "d", ".test.swp": "e"}.items():
        write_lines(tmp_path / "data" / name, [line])
    assert paragraphs("data") == {"train": ["a"], "valid": ["b"], "test": ["c"]}


def folder_of(*names):
    for name in names:
        write_lines(Path("data", name), [f"{name} {i}" for i in range(40)])
    return "data"


def files_in(split):
    return sorted({line.split()[0] for line in split})


@pytest.mark.parametrize(
    "names",
    [
        "dev-corpus.train.txt dev-corpus.valid.txt dev-corpus.test.txt",
        "training.txt validation.txt testing.txt",
        "train_test_split/train.txt train_test_split/val.txt train_test_split/test.txt",
        "fi_train.txt fi_dev.txt fi_test.txt",
        "train-00000-of-00001.txt validation-00000-of-00001.txt test-00000-of-00001.txt",
    ],
)
def test_real_splits_are_found_and_stderr_says_what_went_where(names, capsys):
    found = paragraphs(folder_of(*names.split(), "LICENSE", "README.md", names.split()[0] + "~"))
    assert [files_in(found[split]) for split in ("train", "valid", "test")] == [[name] for name in names.split()]
    said = capsys.readouterr().err
    assert f"test: {names.split()[2]}" in said and "left out: LICENSE, README.md" in said


def test_with_no_third_split_the_test_text_is_not_trained_on():
    found = paragraphs(folder_of("train.txt", "test.txt"))
    assert [files_in(found[split]) for split in ("train", "valid", "test")] == [
        ["train.txt"],
        ["train.txt"],
        ["test.txt"],
    ]
    assert not set(found["train"]) & set(found["valid"])


def test_books_whose_titles_have_a_splits_name_are_one_text():
    books = ["a-room.txt", "the-great-train-robbery.txt", "the-turing-test.txt", "val-mcdermid.txt"]
    assert files_in(paragraphs(folder_of(*books, "zz/LICENSE"))["train"]) == books


@pytest.mark.parametrize(
    "names", ["train.txt test.txt my-dev-set.txt", "test.txt other.txt", "train/test.txt test.txt"]
)
def test_an_ambiguous_folder_is_refused(names):
    with pytest.raises(cli.InputError, match=r"ambiguous|named for both"):
        corpus.load(folder_of(*names.split()))


def test_a_copy_is_read_once_a_link_is_followed_and_a_dangling_one_is_refused(tmp_path):
    folder_of("train.txt", "valid.txt")
    Path("data/train.txt.gz").write_bytes(gzip.compress(Path("data/train.txt").read_bytes()))
    Path("data/test").symlink_to(write_lines(tmp_path / "far/a.txt", ["far"]).parent)
    found = paragraphs("data")
    assert len(found["train"]) == 40 and found["test"] == ["far"]
    Path("data/more.txt").symlink_to("missing")
    with pytest.raises(cli.InputError, match="a link to nothing"):
        corpus.load("data")


def test_the_working_folder_is_the_same_corpus_after_a_run_and_demo_is_not_passed_over():
    write_lines(Path("a.txt"), LINES)
    before = paragraphs(".")
    write_lines(Path("runs/old/train.log"), ["a log"])
    assert paragraphs(".") == before
    write_lines(Path("demo/a.txt"), LINES)
    with pytest.raises(cli.InputError, match=r"--data=\./demo"):
        corpus.load("demo")


def test_any_other_folder_is_one_text_in_order_of_name(tmp_path):
    write_lines(tmp_path / "data" / "b.txt", LINES[50:])
    write_lines(tmp_path / "data" / "a.txt", LINES[:50])
    assert paragraphs("data") == splits_of(LINES)


def test_no_line_of_the_demo_leaks_into_its_held_out_text():
    lines = [line.strip() for split in paragraphs("demo").values() for line in split]
    assert len(set(lines)) == len(lines) > 3000
    assert corpus.count_leaks(corpus.load("demo")) == {"valid": 0, "test": 0}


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


def test_wikipedia_is_the_languages_and_its_held_out_text_needs_only_the_first_file(hub_cache, offline):
    folder = (
        hub_cache.parents[3]
        / "datasets--wikimedia--wikipedia/snapshots"
        / downloads.WIKIPEDIA["revision"]
        / "20231101.fi"
    )
    folder.mkdir(parents=True)
    (folder / "train-00000-of-00002.parquet").write_bytes(
        parquet(text=["\n\n".join(LINES[:60]), "\n".join(LINES[60:])])
    )
    assert paragraphs("wikipedia", 5, "fi") == splits_of(LINES) | {"train": splits_of(LINES)["train"][:5]}
    (folder / "train-00001-of-00002.parquet").write_bytes(parquet(text=["more"]))
    assert paragraphs("wikipedia", None, "fi")["train"] == [*splits_of(LINES)["train"], "more"] and not offline


def test_unreachable_wikitext_names_the_other_corpora(hub_cache, offline):
    with pytest.raises(cli.InputError, match=r"--data=demo.*--data=PATH"):
        corpus.load("wikitext")
    assert len(offline) <= 2  # no long series of retries


@pytest.mark.parametrize(
    "texts",
    [
        ['"Stop."', "Go."],
        ['"Open', "middle", 'close"'],
        ['"Open', "never closed"],
        ['"Stop," he said.'],
        ["Hello, world."],
    ],
)
def test_a_tsv_without_quoting_is_read_as_it_stands(texts):
    rows = [f"{i}\t{text}" for i, text in enumerate(texts)]
    assert list(readers.read([write_lines(Path("a.tsv"), ["id\ttext", *rows])])) == texts
    if "middle" not in texts:  # in one column, that is a quoted field of three lines
        assert list(readers.read([write_lines(Path("a.tsv"), ["text", *texts])])) == texts
    pairs = write_lines(Path("pairs.tsv"), ["sen\twrong_sen", *(f"{text}\tx" for text in texts)])
    assert minimal_pairs.read_file(pairs) == [(text, "x") for text in texts]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("delimiter", "\t,;")
def test_any_table_that_a_csv_writer_makes_comes_back(delimiter, quoting):
    rng = random.Random(0)
    for _ in range(300):
        texts = [
            "".join(rng.choices('aab ",;' + rng.choice("\t\n"), k=rng.randrange(4))) + rng.choice('x"')
            for _ in range(3)
        ]
        columns = rng.choice([["text"], ["id", "text"], ["text", "id"]])
        path = Path("a.tsv" if delimiter == "\t" else "a.csv")
        if columns == ["text"] and delimiter == ";":
            continue  # nothing in such a file names its delimiter
        with open(path, "w", newline="") as file:
            writer = csv.DictWriter(file, columns, delimiter=delimiter, quoting=quoting, extrasaction="ignore")
            writer.writeheader(), writer.writerows({"id": 1, "text": text} for text in texts)
        assert list(readers.read_csv(path)) == texts
