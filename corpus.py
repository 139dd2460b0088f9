"""Files, folders or a download -> paragraphs, in three splits. Text is streamed from disk, never held whole."""

import bz2
import csv
import filecmp
import gzip
import hashlib
import html
import io
import json
import lzma
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from cli import InputError, hint, require

MAX_PARAGRAPH = 500_000  # characters; the longest in Wikipedia have a few thousand
MAX_RECORD = 50_000_000  # characters in one line of JSON Lines or in a JSON array, which may hold a whole book
MAX_HELD_OUT = 1000  # paragraphs each for validation and test, where a corpus does not bring them

Source = Callable[[], Iterator[str]]  # each call reads the paragraphs anew


@dataclass(frozen=True)
class Text:
    """Paragraphs that can be read again and again, with their measure. Each counts one newline."""

    source: Source
    paragraphs: int
    chars: int
    bytes: int
    sha256: str

    def __iter__(self) -> Iterator[str]:
        digest = hashlib.sha256()
        for paragraph in self.source():
            digest.update(paragraph.encode() + b"\n")
            yield paragraph
        require(digest.hexdigest() == self.sha256, "the corpus changed while it was being read; start again")


Splits = dict[str, Text]


def measure(source: Source) -> Text:
    paragraphs = chars = size = 0
    digest = hashlib.sha256()
    for paragraph in source():
        line = paragraph.encode() + b"\n"
        digest.update(line)
        paragraphs, chars, size = paragraphs + 1, chars + len(paragraph) + 1, size + len(line)
    return Text(source, paragraphs, chars, size, digest.hexdigest())


def hashes(splits: Splits) -> dict[str, str]:
    return {split: text.sha256 for split, text in splits.items()}


# ---- One file ----


def open_zstd(path: Path, mode: str, encoding: str) -> io.TextIOWrapper:
    import pyarrow

    return io.TextIOWrapper(pyarrow.input_stream(str(path), compression="zstd"), encoding=encoding)


OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open, ".zst": open_zstd}


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in OPENERS else path


def read_lines(path: Path, limit: int = MAX_PARAGRAPH) -> Iterator[str]:
    """The lines of a UTF-8 file, which may be compressed."""
    try:
        with OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as file:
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


def read_table(path: Path, needed: Iterable[str]) -> Iterator[dict[str, str]]:
    """The rows of a CSV or TSV file that has these columns, by the header's names in lower case."""
    csv.field_size_limit(MAX_RECORD)
    name = "TSV" if "\t" in first_line(path) else "CSV"
    header: list[str] = []
    delimiter = max("\t,;" if name == "TSV" else ",;", key=first_line(path).count)
    rows = csv.reader(read_lines(path, MAX_RECORD), delimiter=delimiter, strict=True)
    try:
        for row in rows:
            if not "".join(row).strip():
                continue
            if not header:
                header = [cell.strip().lower() for cell in row]
                for column in needed:
                    require(column in header, f'{path} is {name} with no "{column}" column; name it in the first row')
                continue
            fits = len(row) >= len(header) - header.count("") and not "".join(row[len(header) :]).strip()
            require(fits, f"{path}, line {rows.line_num}: {len(row)} {name} cells under a header of {len(header)}")
            yield dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise InputError(f"{path}, line {rows.line_num}: not valid {name} ({error}); check its quotes") from error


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
OPENINGS = {r"<doc id=": read_wikiextractor, r'\{\s*".*":.*\}$': read_jsonl}  # for a name that gives no format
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


# ---- A folder ----

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(["valid", "val", "validation", "dev"], "valid")
NOT_TEXT = re.compile(  # hidden files, backups, what describes a corpus, and media
    r"\..*|.*~|#.*#|__MACOSX|__pycache__|(README|LICEN[CS]E)[-_].*"
    r"|(?i:(readme|licen[cs]e|copying|notice|citation|changelog|dataset_infos?|(md5|sha\d+)sums)(\..*)?"
    r"|thumbs\.db|desktop\.ini|.*\.(bak|old|orig|swp|tmp|partial|md5|sha256|png|jpe?g|gif|svg|mp3|wav))"
)
OUR_OUTPUTS = "checkpoint.npz", "sha256.json", "model.safetensors", "compare.json", ".shards"  # each marks a folder


def walk(folder: Path, visited: set[Path], left_out: list[Path]) -> Iterator[Path]:
    """The files that may hold text, in order of name, and through links."""
    visited.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if NOT_TEXT.fullmatch(path.name):
            left_out.append(path)
        elif not path.is_dir():
            require(path.exists(), f"{path} is a link to nothing; mend or remove it")
            require(path.is_file(), f"{path} is a pipe or a device; move it out of the corpus")
            yield path
        elif path.resolve() in visited or is_our_output(path):
            left_out.append(path)
        else:
            yield from walk(path, visited, left_out)


def is_our_output(folder: Path) -> bool:
    return folder.resolve() == Path("runs").resolve() or any((folder / name).exists() for name in OUR_OUTPUTS)


def words_of(name: str) -> list[str]:
    """Numbers do not count, nor what follows a shard's: train-00000-of-00002-6e587552 is `train`."""
    return re.findall(r"[^\W\d_]+", re.sub(r"\d+-of-\d+[^.]*", "", name.lower()))


def name_splits(root: Path, files: list[Path]) -> dict[Path, set[str]]:
    """A split's name counts as a folder's name, between dots, or as the one word by which two paths differ."""
    named: dict[Path, set[str]] = {file: set() for file in files}
    alike: dict[tuple[str, ...], dict[Path, str]] = defaultdict(dict)  # a path with a gap -> what fills the gap
    for file in files:
        path = uncompressed(file.relative_to(root))
        for part in [*path.parts[:-1], *path.name.split(".")]:
            if (word := " ".join(words_of(part))) in SPLITS:
                named[file].add(SPLITS[word])
        for name in [*path.parents, path.with_suffix("")]:
            words = words_of(str(name))
            for i, word in enumerate(words):
                if word in SPLITS:
                    alike[*words[:i], "*", *words[i + 1 :]][file] = SPLITS[word]
    for fillers in alike.values():
        if len(set(fillers.values())) > 1:
            for file, split in fillers.items():
                named[file].add(split)
    return named


def drop_copies(files: list[Path], left_out: list[Path]) -> list[Path]:
    """Each text once: of two files with the same bytes, or with one name and the same text, only the first."""
    by_name: dict[Path, Path] = {}
    by_size: dict[int, list[Path]] = defaultdict(list)
    kept: list[Path] = []
    for file in files:
        same_size = by_size[file.stat().st_size]
        twin = by_name.setdefault(uncompressed(file).with_suffix(""), file)
        copy = any(filecmp.cmp(file, other, shallow=False) for other in same_size)
        if twin != file and not copy:
            copy = all(a == b for a, b in zip_longest(read([twin]), read([file])))
            one_file = uncompressed(twin) == uncompressed(file)
            require(copy or not one_file, f"{twin} and {file} have one name and different texts; remove one")
        (left_out if copy else kept).append(file)
        same_size.append(file)
    return kept


def sort_folder(root: Path) -> dict[str, list[Path]]:
    """The files of each split that a folder brings, or of "all" if it brings none. Says on stderr what went where."""
    left_out: list[Path] = []
    files = list(walk(root, set(), left_out))
    found: dict[str, list[Path]] = defaultdict(list)
    others: list[Path] = []
    for file, splits in name_splits(root, files).items():
        require(len(splits) < 2, f"{file} is named for both {' and '.join(sorted(splits))}; rename or move it")
        (found[splits.pop()] if splits else others).append(file)

    # What the rule does not name must not look like a split, or held-out text could be trained on.
    hinted = {file: {SPLITS[w] for w in words_of(str(file.relative_to(root))) if w in SPLITS} for file in others}
    doubtful = [file for file in others if hinted[file]]
    advice = "name the files train.*, valid.* and test.*, or else give them names with no split in them"
    if doubtful and (found or (doubtful == others and len(set(map(frozenset, hinted.values()))) > 1)):
        raise InputError(f"it is ambiguous whether {doubtful[0]} is a split; {advice}")
    if found and others and "train" not in found:
        raise InputError(f"it is ambiguous whether {others[0]} is the training split; {advice}")
    if len(found) > 1:
        left_out += others
    groups = {split: drop_copies(own, left_out) for split, own in (found if len(found) > 1 else {"all": files}).items()}

    for name, paths in [*groups.items(), ("left out", sorted(left_out))]:
        if paths:
            more = f" and {len(paths) - 20:,} more" if len(paths) > 20 else ""
            listed = ", ".join(path.relative_to(root).as_posix() for path in paths[:20])
            hint(f"{root}: {'one text' if name == 'all' else name}: {listed}{more}")
    return groups


# ---- Corpora that have a name ----

WIKITEXT = dict(repo_id="Salesforce/wikitext", repo_type="dataset", revision="b08601e04326c79dfdd32d625aee71d232d685c3")
WIKITEXT_FILES = {"train": 2, "validation": 1, "test": 1}  # split -> the number of its Parquet files
WIKIPEDIA = WIKITEXT | dict(repo_id="wikimedia/wikipedia", revision="b04c8d1ceb2f5cd4588862100d08de323dccfbaa")
NO_DOWNLOAD = "use --data=demo, which needs no download, or --data=PATH for your own text"


def read_demo() -> Iterator[str]:
    """Python's language reference, less the lines that it repeats, which would leak into the held-out text."""
    from pydoc_data.topics import topics

    first: dict[str, str] = {}
    for line in "\n".join(topics.values()).split("\n"):
        first.setdefault(line.strip(), line.rstrip())
    return filter(None, first.values())


def download(name: str, advice: str, repo_id: str, **where: Any) -> Path:
    """A file of the Hugging Face hub. One that is in the cache needs no network."""
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(repo_id, name, **where), str):
        return Path(cached)
    try:  # ask once first: the download itself retries for a long time
        hub.get_hf_file_metadata(hub.hf_hub_url(repo_id, name, **where), timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
        return Path(hub.hf_hub_download(repo_id, name, **where))
    except Exception as error:  # the types differ between versions of the hub's HTTP client
        raise InputError(f"cannot download {repo_id} from Hugging Face ({type(error).__name__}); {advice}") from error


def read_wikitext(split: str) -> Iterator[str]:
    """The study's paragraphs: lines of over 200 characters that are not headings. A file is fetched when reached."""
    count = WIKITEXT_FILES[split]
    for i in range(count):
        path = download(f"wikitext-103-raw-v1/{split}-{i:05}-of-{count:05}.parquet", NO_DOWNLOAD, **WIKITEXT)
        yield from (line.rstrip() for line in read_file(path) if len(line) > 200 and not line.strip().startswith("="))


def wikipedia(language: str) -> dict[str, Source]:
    """The held-out text is the end of the first file, so that a small --paras fetches no other."""
    import huggingface_hub as hub

    folder = f"20231101.{language}"
    snapshot = Path(hub.constants.HF_HUB_CACHE, "datasets--wikimedia--wikipedia", "snapshots", WIKIPEDIA["revision"])
    known = [path.name for path in snapshot.glob(f"{folder}/*.parquet")]
    try:
        known = known or [entry.path for entry in hub.list_repo_tree(path_in_repo=folder, **WIKIPEDIA)]  # type: ignore
        count = int(Path(known[0]).stem.rpartition("-of-")[2])
    except Exception as error:
        cause = f"cannot find a Wikipedia in {language!r} on Hugging Face ({type(error).__name__})"
        raise InputError(f"{cause}; check --language, or {NO_DOWNLOAD}") from error
    names = [f"{folder}/train-{i:05}-of-{count:05}.parquet" for i in range(count)]

    def read_files(some: list[str]) -> Iterator[str]:
        return read(download(name, NO_DOWNLOAD, **WIKIPEDIA) for name in some)

    found = hold_out(partial(read_files, names[:1]), ["valid", "test"], "wikipedia")
    return found | {"train": lambda: chain(found["train"](), read_files(names[1:]))}


# ---- The splits ----


def sources(data: str, language: str = "en") -> dict[str, Source]:
    """The readers of the corpus's own splits, or the one reader "all" if it has none."""
    path = Path(data).expanduser()
    if data in ("demo", "wikitext", "wikipedia") and path.exists() and not is_our_output(path):
        advice = f"write --data=./{data} for yours, or rename it to get ours"
        require(path.is_dir() and not any(walk(path, set(), [])), f"--data={data} is also a path here; {advice}")
    if data == "demo":
        return {"all": read_demo}
    if data == "wikitext":
        return {SPLITS[split]: partial(read_wikitext, split) for split in WIKITEXT_FILES}
    if data == "wikipedia":
        return wikipedia(language)
    require(
        data and path.exists(), f"no such file or folder: {data!r}; --data takes demo, wikitext, wikipedia or a path"
    )
    if path.is_dir():
        return {split: partial(read, files) for split, files in sort_folder(path).items()}
    require(path.is_file(), f"{data} is a pipe or a device, and the text is read more than once; save it to a file")
    return {"all": partial(read, [path])}


def part(source: Source, start: int, stop: int | None) -> Source:
    return lambda: islice(source(), start, stop)


def hold_out(source: Source, names: list[str], data: str) -> dict[str, Source]:
    """Cut these splits from the end of a text: 5% each. The rest is for training."""
    total = sum(1 for _ in source())
    require(total, f"{data} is empty; give --data some text, a paragraph a line")
    held = min(total // 20, MAX_HELD_OUT)
    require(held, f"{data} is too short: {total} paragraphs (lines), and holding out 5% takes 20; add more text")
    end = total - len(names) * held
    found = {"train": part(source, 0, end)}
    for i, name in enumerate(names):
        found[name] = part(source, end + i * held, end + (i + 1) * held)
    return found


def three_splits(found: dict[str, Source], data: str, paras: int | None) -> Splits:
    require(found.keys() & {"all", "train"}, f"{data} has held-out splits but no training split; add a train.txt")
    if missing := [name for name in ("valid", "test") if name not in found]:
        if "train" in found:
            hint(f"{data} has no {missing[0]} split, so the end of its training text is held out as one")
        found = found | hold_out(found.get("train") or found["all"], missing, data)
    splits = {name: measure(part(found[name], 0, paras if name == "train" else None)) for name in ("train", "valid")}
    splits["test"] = measure(found["test"])
    for name, text in splits.items():
        require(text.paragraphs, f"the {name} split of {data} is empty; give it some text, a paragraph a line")
    return splits


def load(data: str, paras: int | None = None, language: str = "en") -> Splits:
    """The splits train (its first `paras` paragraphs), valid and test. This reads them, and so checks them."""
    require(paras is None or paras >= 1, "--paras must be 1 or more; leave it out to use every paragraph")
    splits = three_splits(sources(data, language), data, paras)
    if paras and splits["train"].paragraphs < paras:
        hint(f"--paras={paras}, but {data} has only {splits['train'].paragraphs:,} training paragraphs; using them all")
    return splits


def overlap(text: Text, train: Text) -> tuple[int, float]:
    """How many paragraphs of a text also stand in the training text, and their share of its characters."""
    own = {hash(paragraph.strip()) for paragraph in text}
    seen = own.intersection(hash(paragraph.strip()) for paragraph in train)
    sizes = [len(paragraph) + 1 for paragraph in text if hash(paragraph.strip()) in seen]
    return len(sizes), sum(sizes) / text.chars


def count_leaks(splits: Splits, refuse: bool = True) -> dict[str, int]:
    """For each held-out split, its paragraphs that also stand in the training text."""
    counts = {}
    for name in "valid", "test":
        counts[name], share = overlap(splits[name], splits["train"])
        found = f"{counts[name]:,} of the {splits[name].paragraphs:,} paragraphs of the {name} split"
        found += f" ({share:.1%} of its characters) also stand in the training text"
        require(share <= 0.5 or not refuse, f"{found}; remove the duplicates")
        if counts[name]:
            hint(f"warning: {found}")
    return counts
