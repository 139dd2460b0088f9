"""One file -> its paragraphs, in any of the formats that text comes in. It is streamed, never held whole."""

import bz2
import csv
import gzip
import html
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from lexicon.cli import InputError, require

STDIN = Path("-")
MAX_PARAGRAPH = 500_000  # characters; the longest in Wikipedia have a few thousand
MAX_RECORD = 50_000_000  # characters in one line of JSON Lines or in a JSON array, which may hold a whole book


def open_zstd(path: Path, mode: str, encoding: str) -> io.TextIOWrapper:
    import pyarrow

    return io.TextIOWrapper(pyarrow.input_stream(str(path), compression="zstd"), encoding=encoding)


OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open, ".zst": open_zstd}


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in OPENERS else path


def read_lines(path: Path, limit: int = MAX_PARAGRAPH) -> Iterator[str]:
    """The lines of a UTF-8 file, which may be compressed."""
    try:
        opener = partial(open, closefd=False) if path == STDIN else OPENERS.get(path.suffix.lower(), open)
        with opener(0 if path == STDIN else path, "rt", encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(partial(file.readline, limit + 2), ""), 1):
                if len(line.removesuffix("\n")) > limit:
                    raise InputError(f"{path}, line {number}: longer than the limit of {limit:,} characters; split it")
                if "\0" in line:
                    raise InputError(f"{path}, line {number}: a NUL byte; remove it, unless this is binary or UTF-16")
                yield line.removeprefix("\ufeff")  # files that were joined each bring their BOM
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.args[-1]}); save it as UTF-8") from error
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"{path} cannot be read ({error}); check that it is whole") from error


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: not valid JSON ({error})") from error


def text_of(record: Any, where: str) -> str:
    if isinstance(record, dict):
        require("text" in record, f'{where}: no "text" field among {list(record)[:8]}; rename the one with the text')
        record = "" if record["text"] is None else record["text"]
        require(isinstance(record, str), f'{where}: "text" is {type(record).__name__}, and must be a string')
    require(isinstance(record, str), f'{where}: expected an object with a "text" field, not {type(record).__name__}')
    require(not re.search("[\ud800-\udfff]", record), f"{where}: an escape is half of a character; mend or remove it")
    return record


def read_jsonl(path: Path) -> Iterator[str]:
    for number, line in enumerate(read_lines(path, MAX_RECORD), 1):
        if line.strip():
            where = f"{path}, line {number}"
            yield text_of(parse_json(line, where), where)


def read_json(path: Path) -> Iterator[str]:
    """An array of records or strings, or one record. JSON Lines go by this name too."""
    if re.fullmatch(r"\{.*\}", first_line(path)):
        yield from read_jsonl(path)
        return
    whole = io.StringIO()
    for line in read_lines(path, MAX_RECORD):
        whole.write(line)
        require(whole.tell() <= MAX_RECORD, f"{path} is past the limit of {MAX_RECORD:,} characters; use JSON Lines")
    records = parse_json(whole.getvalue().strip() or "[]", str(path))
    for number, record in enumerate(records if isinstance(records, list) else [records], 1):
        yield text_of(record, f"{path}, record {number}")


def csv_rows(path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with its line."""
    csv.field_size_limit(MAX_RECORD)
    rows = csv.reader(read_lines(path, MAX_RECORD), delimiter=delimiter, strict=True)
    try:
        yield from ((rows.line_num, row) for row in rows if "".join(row).strip())
    except csv.Error as error:
        raise InputError(f"{path}, line {rows.line_num}: not valid CSV ({error}); check its quotes") from error


def tsv_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The same, where a quote is text like any other."""
    lines = enumerate(read_lines(path, MAX_RECORD), 1)
    return ((number, line.removesuffix("\n").split("\t")) for number, line in lines if line.strip())


def has_quoting(path: Path) -> bool:
    """Most TSV files have none. One has it only if all of it parses strictly so, and some field needs it."""
    try:
        breaks = {"\t" in cell or "\n" in cell for _, row in csv_rows(path, "\t") for cell in row}
    except InputError:
        return False
    widths, has_doubled_quote = set(), False
    for _, row in tsv_rows(path):
        widths.add(len(row))
        has_doubled_quote |= any(cell[:1] == '"' and '""' in cell[1:-1] for cell in row)
    is_table = len(widths) == 1 and widths != {1}  # as it stands, so an open quote has only swallowed some rows
    quoted_header = first_line(path).startswith('"')
    return has_doubled_quote or quoted_header or (True in breaks and not is_table)


def read_table(path: Path, needed: Iterable[str]) -> Iterator[dict[str, str]]:
    """The rows of a CSV or TSV file that has these columns, by the header's names in lower case."""
    opening = next((line for line in read_lines(path, MAX_RECORD) if line.strip()), "")
    if "\t" in opening or (uncompressed(path).suffix.lower() == ".tsv" and not re.search("[,;]", opening)):
        name, rows = "TSV", csv_rows(path, "\t") if has_quoting(path) else tsv_rows(path)
    else:
        name, rows = "CSV", csv_rows(path, max(",;", key=opening.count))
    header: list[str] = []
    for number, row in rows:
        if not header:
            header = [cell.strip().lower() for cell in row]
            while not header[-1]:  # a spreadsheet leaves empty columns at the end
                header.pop()
            for column in needed:
                require(column in header, f'{path} is {name} with no "{column}" column; name it in the first row')
        elif len(row) < len(header) or "".join(row[len(header) :]).strip():
            cells = f"{len(row)} {name} cells under a header of {len(header)}"
            raise InputError(f"{path}, line {number}: {cells}: {str(row)[:80]}")
        else:
            yield dict(zip(header, row, strict=False))


def read_csv(path: Path) -> Iterator[str]:
    return (row["text"] for row in read_table(path, ["text"]))


def read_conllu(path: Path) -> Iterator[str]:
    found = False
    for line in read_lines(path):
        if sentence := re.match(r"\s*#\s*text\s*= ?(.*)", line):
            found = True
            yield sentence[1]
    require(found, f'{path} is CoNLL-U with no "# text =" lines; save its sentences as plain text')


def read_wikiextractor(path: Path) -> Iterator[str]:
    return (html.unescape(line) for line in read_lines(path) if not line.startswith(("<doc id=", "</doc>")))


def read_parquet(path: Path) -> Iterator[str]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            require("text" in file.schema_arrow.names, f'{path} has no "text" column; rename the one with the text')
            for batch in file.iter_batches(batch_size=1024, columns=["text"]):
                for text in batch["text"].drop_null().to_pylist():
                    require(isinstance(text, str), f'{path}: the "text" column must hold strings')
                    yield text
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise InputError(f"{path} cannot be read as Parquet ({error}); write or fetch it again") from error


READERS = {".parquet": read_parquet, ".json": read_json, ".csv": read_csv, ".tsv": read_csv, ".conllu": read_conllu}
READERS |= dict.fromkeys([".jsonl", ".ndjson", ".jl"], read_jsonl)
OPENINGS = {r"<doc id=": read_wikiextractor, r'\{\s*"(?>.*?":).*\}$': read_jsonl}  # for a name that gives no format
OPENINGS[r"# (newdoc\b|sent_id =|text =|global\.columns)"] = read_conllu
ARCHIVES = ".zip .tar .tgz .7z .rar .lz4 .br"
DOCUMENTS = ".html .htm .xhtml .xml .tei .rtf .pdf .doc .docx .odt .epub .xls .xlsx .arrow .ipynb .conll .srt .vtt"


def first_line(path: Path) -> str:
    return next((line.strip() for line in read_lines(path, MAX_RECORD) if line.strip()), "")


def refuse_pointer(path: Path) -> None:
    with open(path, "rb") as file:
        pointer = b"version https://git-lfs" in file.read(30)
    require(not pointer, f"{path} is a Git LFS pointer, not the file itself; run git lfs pull")


def read_file(path: Path) -> Iterator[str]:
    """The lines of a file's text, in the format that its name gives, or else its first line."""
    refuse_pointer(path)
    suffix = uncompressed(path).suffix.lower()
    require(suffix not in ARCHIVES.split(), f"{path} is a {suffix} archive; unpack it first")
    require(suffix not in DOCUMENTS.split(), f"{path} is {suffix[1:].upper()}; save its text alone, as a plain file")
    reader = READERS.get(suffix)
    if not reader:
        opening = first_line(path)
        markup = re.match(r"<(!doctype html|html\b|\?xml\b)", opening.lower())
        require(not markup, f"{path} is HTML or XML; save its text alone, as a plain file")
        reader = next((reader for pattern, reader in OPENINGS.items() if re.match(pattern, opening)), None)
    if not reader:
        yield from read_lines(path)
        return
    for text in reader(path):
        yield from io.StringIO(text.removeprefix("\ufeff"), newline=None)


def read(paths: Iterable[Path]) -> Iterator[str]:
    """The paragraphs of some files: each line that is not blank, less its trailing white space."""
    for path in paths:
        for line in read_file(path):
            if paragraph := line.rstrip():
                if len(paragraph) > MAX_PARAGRAPH:
                    raise InputError(f"{path} has a line past the limit of {MAX_PARAGRAPH:,} characters; split it")
                if "\0" in paragraph:
                    raise InputError(f"{path} has a NUL character after {paragraph.split(chr(0))[0][-30:]!r}")
                yield paragraph
