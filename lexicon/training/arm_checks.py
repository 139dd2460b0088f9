"""A user's own model is trusted with nothing: its FLOPs are counted, and it must not see later tokens."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from lexicon import cli
from lexicon.cli import require
from lexicon.hardware import Machine
from lexicon.model import GPT, GPTConfig, cross_entropy
from lexicon.settings import Config
from lexicon.tokenizer.dataset import Data
from lexicon.tokenizer.shards import Tokens
from lexicon.training import scoring
from lexicon.training.batches import Batches

aten = torch.ops.aten
CPU = Machine(torch.device("cpu"))
REAL_BATCHES = 3  # of those that the score takes, on which causality is checked
DRAWS_AT_FIRST, DRAWS_LATER = 12, 2  # trial steps that are counted before training, and whenever the loss is logged
LEEWAY = 0.01  # of a step's FLOPs, by which it may vary


def name_of(thing: object) -> str:
    if any(kind.__module__ == "model" for kind in type(thing).__mro__):
        return f"a {type(thing).__name__} of a model.py that differs from ours (import its classes from lexicon)"
    return type(thing).__name__


def checked(model: Any, config: GPTConfig, embedding: nn.Module, path: str) -> GPT:
    require(isinstance(model, GPT), f"{path}: model() returned {name_of(model)}, not a lexicon.GPT")
    require(model.embedding is embedding, f"{path}: the model must use the embedding that it is given")
    same_context = model.config.block_size == config.block_size
    require(same_context, f"{path}: the model must keep its block_size; change that with --block_size")
    trial = on_the_cpu(model)
    ids = random_ids(trial, 2)
    with cli.blame(path), torch.random.fork_rng(devices=[]):
        loss = trial(ids, ids, trial.table())
        require(getattr(loss, "shape", None) == (), f"{path}: given targets, forward() must return one loss")
        loss.backward()
        has_logits = getattr(trial(ids), "shape", None) == (*ids.shape, model.embedding.num_embeddings)
        require(has_logits, f"{path}: with no targets, forward() must return the logits")
    return model


def admit(model: GPT, cfg: Config, data: Data, path: str) -> None:
    """Before training. This notes the FLOPs on the model."""
    trial = on_the_cpu(model)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for parameter in trial.parameters():  # a layer that starts at zero would hide what it lets through
            parameter.add_(0.1 * torch.randn_like(parameter))
    require_causal(trial, data.streams["valid"], data.tokenizer.separator, path)
    if model.copy_head and not calls_head_loss(model):  # several processes would wait for its gradient
        model.copy_head.requires_grad_(False)
    with cli.blame(path):
        vars(model)["extra_flops"] = extra_flops(model, cfg.batch_size)
        vars(model)["window_flops"] = count_flops(on_the_cpu(model), random_ids(trial, 1))
    require_steady(model, Batches(data.streams["train"], cfg, CPU), 0, path)


def on_the_cpu(model: GPT) -> GPT:
    """A copy with a plain table and the full softmax, on which a trial leaves no trace."""
    trial = model.fold().cpu().train()
    trial.cross_entropy = cross_entropy
    return trial


def random_ids(model: GPT, n_windows: int, among: int | None = None) -> Tensor:
    shape, generator = (n_windows, model.config.block_size), torch.Generator().manual_seed(0)
    return torch.randint(among or model.embedding.num_embeddings, shape, generator=generator).to(model.table().device)


# ---- Causality ----


@torch.no_grad()
def require_causal(model: GPT, tokens: Tokens, separator: int, path: str) -> None:
    """A place must get the same predictions whatever follows it, and whatever the other windows hold.

    A cache of n-grams shows its fault only where text repeats. So the windows are those that the score takes of these
    tokens, and also some that are made of three tokens.
    """
    machine, training = Machine(model.table().device), model.training
    scored = scoring.batches(tokens, separator, model.config.block_size, scoring.BATCH_TOKENS, machine)
    real = [ids[:, :-1] for ids, _, _ in islice(scored, REAL_BATCHES)]
    with cli.blame(path):
        for ids in random_ids(model, 4, among=3), *real:
            before, others = log_probabilities(model.eval(), ids), random_ids(model, len(ids))
            for kept in parts_to_keep(*ids.shape):
                kept = kept.to(ids.device)
                after = log_probabilities(model, torch.where(kept, ids, others))[kept]
                same = torch.allclose(before[kept], after, atol=1e-4, equal_nan=True)
                fault = "sees later tokens or other windows, or draws random numbers outside training"
                require(same, f"{path}: the model {fault}")
    model.train(training)


def log_probabilities(model: GPT, ids: Tensor) -> Tensor:
    """A copy head reads `hidden`, which the logits need not depend on."""
    return model.probabilities(ids).log() if model.copy_head else model(ids).log_softmax(-1)


def parts_to_keep(n_windows: int, length: int) -> Iterator[Tensor]:
    """Masks of [windows, length]: the starts of all the windows, and then every other window whole."""
    windows, places = torch.meshgrid(torch.arange(n_windows), torch.arange(length), indexing="ij")
    for end in sorted({1, 2, 3, length // 3, length // 2, length // 2 + 1, length - 1} & set(range(1, length))):
        yield places < end
    yield from (windows % 2 == 0, windows % 2 == 1, windows == 0)


def calls_head_loss(model: GPT) -> bool:
    """Whether its loss comes through `head_loss`, which has the sampled softmax and trains the copy head."""
    trial, calls = on_the_cpu(model), []

    def noted(h: Tensor, table: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        calls.append(targets)
        return cross_entropy(h, table, targets)

    trial.cross_entropy, ids = noted, random_ids(trial, 2)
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


def count_flops(model: GPT, ids: Tensor) -> int:
    """Of the products of a forward and a backward pass, without building the table."""
    unfused = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)  # or an LSTM's products would not show
    with torch.random.fork_rng(devices=[]), unfused:
        torch.default_generator.manual_seed(int(ids.sum()))
        with FlopCounterMode(display=False, custom_mapping=UNCOUNTED) as counter:
            model(ids, ids.roll(-1, 1), model.table()).backward()
    return counter.get_total_flops()


def extra_flops(model: GPT, batch_size: int) -> int:
    """What a step costs beyond that of our GPT with the same config. It may be negative."""
    theirs = on_the_cpu(model)
    with torch.random.fork_rng(devices=[]):
        ours = on_the_cpu(GPT(theirs.config, theirs.embedding))
    one, two = (count_flops(theirs, ids) - count_flops(ours, ids) for ids in (random_ids(ours, 1), random_ids(ours, 2)))
    return one + (batch_size - 1) * (two - one)  # each later window costs the same


def require_steady(model: GPT, batches: Batches, step: int, path: str) -> None:
    """Every step is charged alike, so its work must not depend on chance, on its text or on the steps before it."""
    trial, charged = on_the_cpu(model), vars(model)["window_flops"]
    for number in range(step, step + (DRAWS_LATER if step else DRAWS_AT_FIRST)):
        with cli.blame(path):
            counted = count_flops(trial, batches.at(number)[:1, :-1].cpu())
        varies = f"the model's work varies: a window took {charged:,} FLOPs at first, and {counted:,} at step {number}"
        advice = "every step must cost the same, so compute a part that you drop, and multiply it by zero"
        require(abs(counted - charged) <= LEEWAY * charged, f"{path}: {varies}; {advice}")
