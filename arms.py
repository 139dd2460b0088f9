"""The arms: which tokens each reads, and which table it starts from."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import checkpoint
from cli import Config, InputError, digest, require
from model import GPT, STD, AffineEmbedding, ComputedEmbedding, FactoredEmbedding, free_embedding


class Arm(NamedTuple):
    tokenizer: str
    forest: str = ""  # the dictionary that its tokens or its table need
    mode: str = ""  # of AffineEmbedding, or "factored" for FactoredEmbedding; none is a free table
    derivation: str = ""  # the mode of the derivations
    bert: bool = False  # a free table starts from BERT's vectors
    shuffled: bool = False  # the null: wrong roots, wrong sources of derivations, or other words' BERT vectors
    frozen: bool = False
    without: tuple[str, ...] = ()  # the parts that a factored table lacks


ARMS = {
    "bpe": Arm("bpe"),
    "bpe-trained": Arm("bpe-trained"),
    "free": Arm("word"),
    "translate": Arm("word", "v6", "translate"),
    "linear": Arm("word", "v6", "linear"),
    "affine": Arm("word", "v6", "affine"),
    "shufroot": Arm("word", "v6", "affine", shuffled=True),
    "lex-v6": Arm("lex-v6", "v6"),
    "lex-v3": Arm("lex-v3", "v3"),
    "deriv-tr": Arm("word", "v3", "affine", "translate"),
    "deriv-aff": Arm("word", "v3", "affine", "affine"),
    "deriv-rot": Arm("word", "v3", "affine", "rotate"),
    "deriv-shuf": Arm("word", "v3", "affine", "affine", shuffled=True),
    "proto": Arm("word", bert=True),
    "proto-shuf": Arm("word", bert=True, shuffled=True),
    "proto-frozen": Arm("word", bert=True, frozen=True),
    "best": Arm("bpe-trained", "v6", "factored"),
    "best-shuf": Arm("bpe-trained", "v6", "factored", shuffled=True),
    "best-nodict": Arm("bpe-trained", "", "factored"),
    "best-nospell": Arm("bpe-trained", "v6", "factored", without=("spelling",)),
    "best-noown": Arm("bpe-trained", "v6", "factored", without=("own",)),
    "best-noops": Arm("bpe-trained", "v6", "factored", without=("operators",)),
}


def prior_path(cache: str, tokens: Sequence[str], text_sha256: str) -> Path:
    return Path(cache, f"bert-{digest([tokens, text_sha256])[:16]}.npz")


def load_prior(cfg: Config, tokens: Sequence[str], text_sha256: str) -> torch.Tensor:
    """BERT's vector of each token, zero where it has none. Its own script makes them, since it needs transformers."""
    path = prior_path(cfg.cache, tokens, text_sha256)
    if not path.exists():
        script = Path(__file__).resolve().parent / "experiments" / "bert_prior.py"
        flags = [f"--{key}={vars(cfg)[key]}" for key in ("data", "paras", "vocab", "cache", "device") if vars(cfg)[key]]
        made = subprocess.run([sys.executable, script, *flags], stdout=subprocess.DEVNULL, check=False)
        require(made.returncode == 0, f"{script.name} did not make the BERT vectors that this needs")
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as arrays:
            return torch.from_numpy(arrays["vectors"])
    except Exception as error:  # as in a checkpoint, a bad byte can fail in many ways
        raise InputError(f"{path} is damaged ({type(error).__name__}); delete it, and it is made again") from error


@torch.no_grad()
def plant(table: torch.Tensor, prior: torch.Tensor, shuffled: bool) -> None:
    """Give each row that has a prior its leading principal components, as loud as the random rows that they replace."""
    rows, width = prior.any(1).nonzero()[:, 0], table.shape[1]
    centred = (prior[rows] - prior[rows].mean(0)).double()
    axes = torch.linalg.eigh(centred.T @ centred).eigenvectors.flip(1)[:, :width]
    axes = axes * axes.gather(0, axes.abs().argmax(0)[None]).sign()  # an axis's sign differs between machines
    turn = torch.linalg.qr(torch.randn(width, axes.shape[1], dtype=torch.double)).Q  # or a few columns would be loud
    vectors = centred @ axes @ turn.T
    if shuffled:  # each takes the vector of the next in a random ring, so none keeps its own
        ring = torch.randperm(len(rows))
        rows, vectors = rows[ring], vectors[ring.roll(1)]
    table[rows] = (STD * vectors / vectors.std()).to(table.dtype)


def build_model(cfg: Config, tokens: Sequence[str], forest: dict[str, Any], prior: torch.Tensor | None = None) -> GPT:
    """The table and the trunk are seeded apart, so that the arms of a seed share whatever they have in common."""
    arm = ARMS[cfg.arm]
    embedding: ComputedEmbedding | torch.nn.Embedding
    torch.default_generator.manual_seed(2 * cfg.seed)
    shuffle_seed = cfg.seed if arm.shuffled else None
    if arm.mode == "factored":
        forest = forest if arm.forest else {"parent": {}}
        embedding = FactoredEmbedding.from_vocab(tokens, forest, cfg.n_embd, cfg.rank, shuffle_seed, arm.without)
    elif arm.mode:
        embedding = AffineEmbedding.from_vocab(
            tokens, forest, cfg.n_embd, cfg.rank, arm.mode, shuffle_seed, arm.derivation, verbose=False
        )
    else:
        embedding = free_embedding(len(tokens), cfg.n_embd).requires_grad_(not arm.frozen)
        if prior is not None:
            plant(embedding.weight, prior, arm.shuffled)
    torch.default_generator.manual_seed(2 * cfg.seed + 1)
    return GPT(checkpoint.trunk_of(vars(cfg)), embedding)
