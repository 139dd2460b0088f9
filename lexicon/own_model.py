"""A user's own model is trusted with nothing: its FLOPs are counted, and it must not see later tokens."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from lexicon import cli
from lexicon.cli import require
from lexicon.model import GPT, GPTConfig

aten = torch.ops.aten


def checked(model: Any, config: GPTConfig, embedding: nn.Module, path: str) -> GPT:
    require(isinstance(model, GPT), f"{path}: model() returned {type(model).__name__}, not a lexicon.GPT")
    require(model.embedding is embedding, f"{path}: the model must use the embedding that it is given")
    same_context = model.config.block_size == config.block_size
    require(same_context, f"{path}: the model must keep its block_size; change that with --block_size")
    trial = on_the_cpu(model)
    ids = random_ids(trial, 2)
    with cli.blame(path), torch.random.fork_rng(devices=[]):
        loss = trial(ids, ids, trial.table())
        require(getattr(loss, "shape", None) == (), f"{path}: given targets, forward() must return one loss")
        loss.backward()
        with torch.no_grad():
            for parameter in trial.parameters():  # a layer that starts at zero would hide what it lets through
                parameter.add_(0.1 * torch.randn_like(parameter))
    require_causal(trial, path)
    return model


def on_the_cpu(model: GPT) -> GPT:
    """A copy with a plain table, on which a trial leaves no trace."""
    return model.fold().cpu().train()


def random_ids(model: GPT, n_windows: int, seed: int = 0) -> Tensor:
    shape = n_windows, model.config.block_size
    ids = torch.randint(model.embedding.num_embeddings, shape, generator=torch.Generator().manual_seed(seed))
    return ids.to(model.table().device)


@torch.no_grad()
def require_causal(model: GPT, path: str) -> None:
    """The start of a window must get the same predictions whatever follows it, and whatever the other window holds."""
    ids, others = random_ids(model, 2), random_ids(model, 2, seed=1)
    length = ids.shape[1]
    with cli.blame(path):
        logits = model.eval()(ids)
        shape = *ids.shape, model.embedding.num_embeddings
        require(getattr(logits, "shape", None) == shape, f"{path}: with no targets, forward() must return the logits")
        for kept in sorted({1, 2, 3, length // 3, length // 2, length // 2 + 1, length - 1} & set(range(1, length))):
            changed = others.clone()
            changed[0, :kept] = ids[0, :kept]
            before, after = (own[0, :kept].log_softmax(-1) for own in (logits, model(changed)))
            fault = "sees later tokens or other windows, or draws random numbers outside training"
            require(torch.allclose(before, after, atol=1e-4, equal_nan=True), f"{path}: the model {fault}")


def calls_head_loss(model: GPT) -> bool:
    """Whether its loss comes through `head_loss`, where the trainer puts the sampled softmax."""
    trial, calls = on_the_cpu(model), []

    def noted(h: Tensor, table: Tensor, targets: Tensor) -> Tensor:
        calls.append(targets)
        return model.head_loss(h, table, targets)

    trial.head_loss, ids = noted, random_ids(trial, 2)
    with torch.random.fork_rng(devices=[]):
        trial(ids, ids, trial.table())
    return bool(calls)


# ---- FLOPs ----


def attention_flops(q: torch.Size, k: torch.Size, is_causal: bool, mask: Any) -> int:
    """Of the two products. Under a mask the queries are the last of the keys, and each sees only those before it."""
    keys = k[-2] - q[-2] / 2 if is_causal or mask is not None else k[-2]
    return int(4 * q.numel() * keys)


def forward_flops(q: Any, k: Any, v: Any, dropout: float = 0, is_causal: bool = False, **more: Any) -> int:
    return attention_flops(q, k, is_causal, more.get("attn_mask"))


def backward_flops(grad: Any, q: Any, k: Any, *rest: Any, **more: Any) -> int:
    return 2 * attention_flops(q, k, rest[-1], more.get("attn_mask"))


def added_product_flops(total: torch.Size, left: torch.Size, right: torch.Size, **_: Any) -> int:
    return 2 * left.numel() * right[-1]


UNCOUNTED = {  # by torch itself
    aten._scaled_dot_product_flash_attention_for_cpu: forward_flops,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: backward_flops,
    aten.addmm_: added_product_flops,
    aten.baddbmm_: added_product_flops,
}


def count_flops(model: GPT, batch_size: int) -> int:
    """Of a step's products, forward and backward, without building the table. Each later window costs the same."""
    counts = []
    for n_windows in 1, 2:
        ids = random_ids(model, n_windows)
        unfused = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)  # or an LSTM's products would not show
        with unfused, FlopCounterMode(display=False, custom_mapping=UNCOUNTED) as counter:
            model(ids, ids, model.table()).backward()
        counts.append(counter.get_total_flops())
    return counts[0] + (batch_size - 1) * (counts[1] - counts[0])


def extra_flops(model: GPT, batch_size: int) -> int:
    """What a step costs beyond that of our GPT with the same config. It may be negative."""
    with torch.random.fork_rng(devices=[]):
        own = on_the_cpu(model)
        return count_flops(own, batch_size) - count_flops(GPT(own.config, own.embedding), batch_size)
