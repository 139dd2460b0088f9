"""What a step costs in FLOPs, and so how many steps a run takes."""

import sys

from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from lexicon.cli import require
from lexicon.model import GPT, ComputedEmbedding, CopyHead, GPTConfig
from lexicon.settings import Config

NO_LIMIT = sys.maxsize  # the steps of a run that only the validation score stops


def trunk_of(cfg: Config) -> GPTConfig:
    """Each of its values is the flag of the same name."""
    return GPTConfig.among(vars(cfg))


def flops_per_token(trunk: GPTConfig, vocab_size: int) -> int:
    """Of the matrix products, forward and backward: the blocks, the heads, and the causal half of attention."""
    mlp_matrices = 2 if trunk.trunk == "gpt2" else 3
    block = 4 * trunk.n_embd + mlp_matrices * trunk.n_hidden + trunk.block_size
    copy_head = trunk.n_embd * (3 * CopyHead.WIDTH + CopyHead.MATCH + 3) + CopyHead.WIDTH * trunk.block_size // 2
    return 6 * (trunk.n_embd * (trunk.n_layer * block + vocab_size) + (copy_head if trunk.copy else 0))


def table_flops(embedding: nn.Module) -> int:
    """Of building the table and its gradient once: what it says itself, or else what torch counts."""
    if not isinstance(embedding, ComputedEmbedding):
        return 0
    if callable(count := getattr(embedding, "flops", None)):
        return int(count())
    with FlopCounterMode(display=False) as counter:
        table = embedding.table()
        if table.requires_grad:
            table.sum().backward()
    embedding.zero_grad()
    return counter.get_total_flops()


def plain_step_flops(cfg: Config, vocab_size: int) -> int:
    """Of our trunk over a free table, which is known before there is a model."""
    return flops_per_token(trunk_of(cfg), vocab_size) * cfg.batch_tokens


def step_flops(model: GPT, cfg: Config) -> int:
    per_token = flops_per_token(model.config, model.embedding.num_embeddings)
    extra = getattr(model, "extra_flops", 0)  # of a user's model, as they were counted when it was built
    return per_token * cfg.batch_tokens + table_flops(model.embedding) + extra


def count_steps(cfg: Config, n_tokens: int, cost: int) -> int:
    """The length of a run whose steps cost that many FLOPs each."""
    if cfg.budget:
        require(cfg.budget * 1e12 >= cost, f"{cfg.budget} TFLOPs are less than one step, {cost / 1e12:.2g}")
        return int(cfg.budget * 1e12 / cost)
    if cfg.passes:
        return max(int(cfg.passes * n_tokens / cfg.batch_tokens), 1)
    return cfg.steps or NO_LIMIT


def rough_passes(cfg: Config, vocab_size: int, n_tokens: int) -> float:
    """Over the training text. This leaves out the cost of building the table."""
    return count_steps(cfg, n_tokens, plain_step_flops(cfg, vocab_size)) * cfg.batch_tokens / n_tokens
