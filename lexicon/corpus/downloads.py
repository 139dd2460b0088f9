"""The corpora that are downloaded, and other files of the Hugging Face hub."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lexicon.cli import InputError, require
from lexicon.corpus.readers import read, read_file, read_lines
from lexicon.files import atomic

WIKITEXT = dict(repo_id="Salesforce/wikitext", repo_type="dataset", revision="b08601e04326c79dfdd32d625aee71d232d685c3")
WIKITEXT_FILES = {"train": 2, "validation": 1, "test": 1}  # split -> the number of its Parquet files
WIKIPEDIA = WIKITEXT | dict(repo_id="wikimedia/wikipedia", revision="b04c8d1ceb2f5cd4588862100d08de323dccfbaa")
SHAKESPEARE = "https://raw.githubusercontent.com/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e"
SHAKESPEARE += "/data/tinyshakespeare/input.txt"
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
NO_DOWNLOAD = "use --data=demo, which needs no download, or --data=PATH for your own text"


def download(name: str, advice: str, repo_id: str, **where: Any) -> Path:
    """A file of the Hugging Face hub. One that is in the cache needs no network."""
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(repo_id, name, **where), str):
        return Path(cached)
    try:  # ask once first: the download itself retries for a long time
        timeout = min(hub.constants.HF_HUB_ETAG_TIMEOUT, 3600)  # its client overflows at one that stands for never
        hub.get_hf_file_metadata(hub.hf_hub_url(repo_id, name, **where), timeout=timeout)
        return Path(hub.hf_hub_download(repo_id, name, **where))
    except Exception as error:  # the types differ between versions of the hub's HTTP client
        raise InputError(f"cannot download {repo_id} from Hugging Face ({type(error).__name__}); {advice}") from error


def read_wikitext(split: str) -> Iterator[str]:
    """The study's paragraphs: lines of over 200 characters that are not headings. A file is fetched when reached."""
    count = WIKITEXT_FILES[split]
    for i in range(count):
        path = download(f"wikitext-103-raw-v1/{split}-{i:05}-of-{count:05}.parquet", NO_DOWNLOAD, **WIKITEXT)
        yield from (line.rstrip() for line in read_file(path) if len(line) > 200 and not line.strip().startswith("="))


def wikipedia_files(language: str) -> list[str]:
    """Their names on the hub. Any one that is in the cache tells how many there are."""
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
    return [f"{folder}/train-{i:05}-of-{count:05}.parquet" for i in range(count)]


def read_wikipedia(names: list[str]) -> Iterator[str]:
    return read(download(name, NO_DOWNLOAD, **WIKIPEDIA) for name in names)


def fetch_shakespeare() -> str:
    """The text of nanoGPT's tiny Shakespeare. It is downloaded once."""
    from urllib.request import urlopen

    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lexicon", "shakespeare.txt")
    if not path.exists():
        try:
            with urlopen(SHAKESPEARE, timeout=20) as response:
                content = response.read()
        except Exception as error:  # urllib, http and ssl each have their own
            cause = f"cannot download {SHAKESPEARE} ({type(error).__name__})"
            raise InputError(f"{cause}; save a copy as {path}, or {NO_DOWNLOAD}") from error
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as file:
            file.write(content)
    text = "".join(read_lines(path))
    is_whole = hashlib.sha256(text.encode()).hexdigest() == SHAKESPEARE_SHA256
    require(is_whole, f"{path} is not nanoGPT's tiny Shakespeare; delete it, and it is downloaded again")
    return text
