import gc
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lexicon import cli, corpus, hardware, tokenize_words, train
from lexicon.comparison import html, jobs, tables
from lexicon.forest import build as forest_build
from lexicon.forest import format as forests
from lexicon.run import arms, prepare
from lexicon.tokenizer import dataset, fitting
from lexicon.training import scoring, step

os.environ["OMP_NUM_THREADS"] = "1"  # for the scripts that tests start; see one_thread

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared" / "data"
CPU = hardware.Machine(torch.device("cpu"))
MODERN = ["--trunk=modern", "--optimizer=muon", "--windows=passes", "--schedule=trapezoid"]
AWKWARD = [
    "She walked; He WALKED, and they  talked\tof 2011.",
    "안녕하세요 naïve cafe\u0301 👩‍👩‍👧 <|endoftext|> \u2028 Ωmega",
    "   Indented, with a no-break\u00a0space.",
]
DERIVATIONS = {  # of words in the demo text
    "suf.ly": "normal direct explicit implicit usual exact current general",
    "suf.ion": "express except collect construct select subtract",
}
SMALL = ["--preset=tiny", "--device=cpu", "--dtype=fp32", "--n_embd=32", "--block_size=32", "--vocab=800", "--steps=12"]


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(line + "\n" for line in lines).encode())
    return path


def stand_in(tokens, forest):
    """As much of an arm's data as its table needs."""
    tokenizer = SimpleNamespace(tokens=tokens, vocab_size=len(tokens), encode=lambda text: [0])
    return dataset.Data({"train": None}, forest, tokenizer, {}, "")


def build(arm, tokens, forest, *flags):
    needed = forest if arms.row(arm).forest else {}
    return arms.build_model(
        arms.resolve(arm), train.configure([*SMALL, f"--arm={arm}", *flags]), stand_in(tokens, needed)
    )


def data_of(cfg):
    return prepare.load_data(cfg)[1]


def result_in(folder):
    return json.loads(Path(folder, "result.json").read_bytes())


def interrupted(monkeypatch, at, argv):
    """Run up to a step, as if Ctrl-C came there."""
    seed_noise = step.seed_noise

    def or_stop(cfg, number, machine):
        if number == at:
            raise KeyboardInterrupt
        seed_noise(cfg, number, machine)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(step, "seed_noise", or_stop)
        train.main([*argv, "--save_every=0"])


def each_sweep(monkeypatch, function):
    """It is called with the flags of each sweep, which does not run."""
    monkeypatch.setattr("sweep.together", lambda argvs: list(map(function, argvs)))


def script(name, *args, env=None):
    command = [sys.executable, str(ROOT / name), *map(str, args)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=os.environ | (env or {}), timeout=300)


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """The models are too small to gain from more, and a busy machine stalls them."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def short_curves():
    """A run of a few steps would spend most of its time on its learning curve."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scoring, "OPENING", 300)
        yield


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """The garbage collector would walk all of torch and transformers, again and again."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports its objects as leaks


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def in_process(monkeypatch, request):
    """Jobs run here, which saves the start of a process. Lists those that ran. Plots are drawn only if a test asks."""
    started = []
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr(tables, "plot", lambda *_: None)
        monkeypatch.setattr(html, "plots", lambda *_: "")

    def start(job, environment):
        started.append(job.cfg)
        train.main([*job.flags, f"--out={job.folder}"])

    monkeypatch.setattr(jobs, "start", start)
    return started


@pytest.fixture
def offline(monkeypatch):
    """Refuses every connection, and lists those that were tried."""
    tried = []

    def refuse(*args, **kwargs):
        tried.append(args)
        raise OSError("no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    if "huggingface_hub" in sys.modules:
        sys.modules["huggingface_hub"].close_session()  # a connection that is kept alive would get past
    return tried


@pytest.fixture(scope="session")
def prose():
    return list(corpus.read_demo())[:900]


@pytest.fixture(scope="session")
def forest():
    return forests.load_forest()


@pytest.fixture(scope="session", autouse=True)
def forest_v3(forest, forest_of_the_demo, tmp_path_factory):
    """A small v3 where the scripts look for theirs, so that no test downloads MorphyNet or writes into the clone."""
    derived = {word + slot[4:]: [slot, word] for slot, words in DERIVATIONS.items() for word in words.split()}
    derived |= {word: link for word, link in forest["parent"].items() if link[1] in derived}
    v3, folder = {"parent": forest_of_the_demo["parent"] | derived}, tmp_path_factory.mktemp("dictionary")
    forests.save_forest(v3, folder / "forest_v3.json")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forests, "BUNDLED", Path(shutil.copy(forests.BUNDLED, folder)))
        yield v3


@pytest.fixture(scope="session", autouse=True)
def forest_of_the_demo(forest, tmp_path_factory):
    """In process, a run gets only the links of the demo's words, since it would load and hash all the others too."""
    words = set(map(forests.entry, forests.count_words([*corpus.read_demo(), *AWKWARD])))
    words |= {root for word in words for root in forests.ancestors(word, forest["parent"])}
    path = tmp_path_factory.mktemp("demo") / "forest_v6.json"
    forests.save_forest(forest | {"parent": {w: link for w, link in forest["parent"].items() if w in words}}, path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forest_build, "BUNDLED", path)
        yield forests.load_forest(path)


@pytest.fixture
def whole_forest(monkeypatch):
    """For a test that needs other words, or sets a run beside a stored one or another process's."""
    monkeypatch.setattr(forest_build, "BUNDLED", ROOT / "dictionary/forest_v6.json")


@pytest.fixture(scope="session")
def gpt2():
    try:
        return tokenize_words.fit("bpe", [], 50257)
    except cli.InputError:
        pytest.skip("GPT-2's tokenizer is neither in the hub's cache nor reachable")


@pytest.fixture(
    params=[kind for kind in fitting.KINDS if not kind.startswith("portable-")]
)  # cuts have their own tests
def kind(request):
    if request.param == "bpe":
        request.getfixturevalue("gpt2")
    return request.param


@pytest.fixture(scope="session")
def data(tmp_path_factory, prose):
    folder = tmp_path_factory.mktemp("data")
    for name, lines in {"train": prose[:860], "valid": prose[860:890], "test": prose[890:] + AWKWARD}.items():
        write_lines(folder / f"{name}.txt", lines)
    return folder


@pytest.fixture(scope="session")
def flags(data, tmp_path_factory):
    return [*SMALL, f"--data={data}", f"--cache={tmp_path_factory.mktemp('cache')}"]


@pytest.fixture(scope="session")
def auto_flags(flags):
    return [*flags, "--preset=auto", "--n_layer=1", "--batch_size=8"]


@pytest.fixture(scope="session")
def auto_run(auto_flags, tmp_path_factory):
    """The folder of a finished run with a copy head. Copy it before you change it."""
    folder = tmp_path_factory.mktemp("auto")
    train.main([*auto_flags, "--steps=150", "--copy=100", f"--out={folder}"])
    return folder


@pytest.fixture(scope="session")
def run(flags, tmp_path_factory):
    """The folder of a finished run. Copy it before you change it."""
    folder = tmp_path_factory.mktemp("run")
    train.main([*flags, "--steps=60", f"--out={folder}"])
    return folder
