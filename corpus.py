"""Files or WikiText -> paragraphs. Text is streamed from disk each time it is needed, never held whole."""

import gzip
import hashlib
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from cli import InputError, hint, require

MAX_PARAGRAPH = 500_000  # characters; the longest in Wikipedia have a few thousand
MAX_RECORD = 50_000_000  # characters in one line of JSON Lines, which may hold a whole book
MAX_HELD_OUT = 1000  # paragraphs each for validation and test, where a corpus brings no splits
SPLITS = {"train": "train", "valid": "valid", "val": "valid", "validation": "valid", "dev": "valid", "test": "test"}
OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open}
WIKITEXT_REPO, WIKITEXT_REVISION = "Salesforce/wikitext", "b08601e04326c79dfdd32d625aee71d232d685c3"
WIKITEXT_FILES = {"train": 2, "validation": 1, "test": 1}  # split -> the number of its Parquet files
HUB_PATIENCE = 5  # seconds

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
        return self.source()


def measure(source: Source, start: int = 0, stop: int | None = None) -> Text:
    def part() -> Iterator[str]:
        return islice(source(), start, stop)

    paragraphs = chars = size = 0
    digest = hashlib.sha256()
    for paragraph in part():
        line = paragraph.encode() + b"\n"
        digest.update(line)
        paragraphs, chars, size = paragraphs + 1, chars + len(paragraph) + 1, size + len(line)
    return Text(part, paragraphs, chars, size, digest.hexdigest())


def read_lines(path: Path, limit: int) -> Iterator[str]:
    with OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(partial(file.readline, limit + 2), ""), 1):
            if len(line.removesuffix("\n")) > limit:
                raise InputError(f"{path}, line {number}: longer than the limit of {limit:,} characters; split it")
            yield line


def read_jsonl(path: Path) -> Iterator[str]:
    for number, line in enumerate(read_lines(path, MAX_RECORD), 1):
        if line.strip():
            try:
                text = json.loads(line)["text"]
                text.encode()  # fails on a number, a null, and an escape that is half of a character
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
                raise InputError(f'{path}, line {number}: expected a JSON object whose "text" is a string') from error
            yield text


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
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} cannot be read as Parquet ({error}); write or fetch it again") from error


def read_file(path: Path) -> Iterator[str]:
    """The lines of a file's text, in the format that its name gives."""
    kind = Path(path.stem if path.suffix.lower() in OPENERS else path.name).suffix.lower()
    try:
        if kind in (".parquet", ".jsonl", ".ndjson", ".json"):
            for text in read_parquet(path) if kind == ".parquet" else read_jsonl(path):
                yield from io.StringIO(text.removeprefix("\ufeff"), newline=None)
        else:
            yield from read_lines(path, MAX_PARAGRAPH)
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.args[-1]}); save it as UTF-8") from error
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"{path} cannot be read ({error}); check that it is whole") from error


def read(paths: Iterable[Path]) -> Iterator[str]:
    """The paragraphs of some files: each line that is not blank, less its trailing white space."""
    for path in paths:
        for line in read_file(path):
            if paragraph := line.rstrip():
                if len(paragraph) > MAX_PARAGRAPH:
                    raise InputError(f"{path} has a line past the limit of {MAX_PARAGRAPH:,} characters; split it")
                if "\0" in paragraph:
                    raise InputError(f"{path} has NUL bytes, so it is binary or UTF-16; save it as UTF-8 text")
                yield paragraph


def read_demo() -> Iterator[str]:
    """Python's language reference, less the lines that it repeats, which would leak into the held-out text."""
    from pydoc_data.topics import topics

    first: dict[str, str] = {}
    for line in "\n".join(topics.values()).split("\n"):
        first.setdefault(line.strip(), line.rstrip())
    return filter(None, first.values())


def download(repo: str, name: str, advice: str, **where: Any) -> Path:
    """A file of the Hugging Face hub. One that is in the cache needs no network."""
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(repo, name, **where), str):
        return Path(cached)
    try:  # ask once first: the download itself retries for a long time
        hub.get_hf_file_metadata(hub.hf_hub_url(repo, name, **where), timeout=HUB_PATIENCE)
        return Path(hub.hf_hub_download(repo, name, **where))
    except Exception as error:  # the types differ between versions of the hub's HTTP client
        raise InputError(f"cannot download {repo} from Hugging Face ({type(error).__name__}); {advice}") from error


def read_wikitext(split: str) -> Iterator[str]:
    """The study's paragraphs: lines of over 200 characters that are not headings. A file is fetched when reached."""
    count = WIKITEXT_FILES[split]
    names = (f"wikitext-103-raw-v1/{split}-{i:05}-of-{count:05}.parquet" for i in range(count))
    advice = "use --data=demo, which needs no download, or --data=PATH for your own text"
    paths = (download(WIKITEXT_REPO, name, advice, repo_type="dataset", revision=WIKITEXT_REVISION) for name in names)
    lines = chain.from_iterable(map(read_file, paths))
    return (line.rstrip() for line in lines if len(line) > 200 and not line.strip().startswith("="))


def sources(data: str) -> dict[str, Source]:
    """The readers of the corpus's own splits, or the one reader "all" if it has none."""
    if data == "wikitext":
        return {SPLITS[split]: partial(read_wikitext, split) for split in WIKITEXT_FILES}
    if data == "demo":
        return {"all": read_demo}
    path = Path(data).expanduser()
    require(data and path.exists(), f"no such file or folder: {data!r}; --data takes wikitext, demo or a path")
    if not path.is_dir():
        require(path.is_file(), f"{data} is a pipe or a device, and the text is read more than once; save it to a file")
        return {"all": partial(read, [path])}
    files = sorted(p for p in path.rglob("*") if p.is_file() and "/." not in "/" + p.relative_to(path).as_posix())
    named: dict[str, list[Path]] = {}
    for file in files:  # train.txt, wiki.valid.raw, test-00000-of-00001.parquet, dev/a.txt
        words = re.findall("[a-z]+", file.relative_to(path).as_posix().lower())
        if split := next((SPLITS[word] for word in words if word in SPLITS), None):
            named.setdefault(split, []).append(file)
    if len(named) == 3:
        return {split: partial(read, found) for split, found in named.items()}
    if "train" in named and len(named) == 2:
        hint(f"{data} lacks a {'test' if 'valid' in named else 'valid'} file, so all its files are read as one text")
    return {"all": partial(read, files)}


def load(data: str, paras: int | None = None) -> dict[str, Text]:
    """The splits train (its first `paras` paragraphs), valid and test. This reads them, and so checks them."""
    require(paras is None or paras >= 1, "--paras must be 1 or more; leave it out to use every paragraph")
    found = sources(data)
    if "all" in found:
        total = sum(1 for _ in found["all"]())
        require(total, f"{data} is empty; give --data some text, a paragraph a line")
        held = min(total // 20, MAX_HELD_OUT)
        require(held, f"{data} is too short: {total} paragraphs (lines), and holding out 5% takes 20; add more text")
        end = total - 2 * held
        bounds = {"train": (0, min(paras or end, end)), "valid": (end, end + held), "test": (end + held, total)}
        splits = {split: measure(found["all"], *bound) for split, bound in bounds.items()}
    else:
        splits = {s: measure(found[s], 0, paras if s == "train" else None) for s in ("train", "valid", "test")}
    for split, text in splits.items():
        require(text.paragraphs, f"the {split} split of {data} is empty; give it some text, a paragraph a line")
    if paras and splits["train"].paragraphs < paras:
        hint(f"--paras={paras}, but {data} has only {splits['train'].paragraphs:,} training paragraphs; using them all")
    return splits
