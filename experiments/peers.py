"""The benchmark's peers: a training step as it is usually written, with the whole batch and all of its logits."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from lexicon.hardware import Machine
from lexicon.settings import Config
from lexicon.tokenizer.dataset import Data


class PlainGPT(nn.Module):
    """Our model's shape in the manner of nanoGPT: fused attention, a tied head, and the library's cross-entropy."""

    def __init__(self, cfg: Config, vocab_size: int) -> None:
        super().__init__()
        d, self.n_head, self.config = cfg.n_embd, cfg.n_head, cfg
        self.token, self.position = nn.Embedding(vocab_size, d), nn.Embedding(cfg.block_size, d)
        layers = range(cfg.n_layer)
        self.qkv = nn.ModuleList(nn.Sequential(nn.LayerNorm(d), nn.Linear(d, 3 * d)) for _ in layers)
        self.out = nn.ModuleList(nn.Linear(d, d) for _ in layers)
        self.mlp = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(d), nn.Linear(d, 4 * d), nn.GELU(), nn.Linear(4 * d, d)) for _ in layers
        )
        self.norm = nn.LayerNorm(d)
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)
        for name, parameter in self.named_parameters():
            if name.startswith("out.") or name.endswith(".3.weight"):  # the layers that add to the residual stream
                parameter.data /= (2 * cfg.n_layer) ** 0.5

    def table(self) -> Tensor:
        return self.token.weight

    def hidden(self, ids: Tensor, table: Tensor) -> Tensor:
        x = F.embedding(ids, table) + self.position.weight
        for qkv, out, mlp in zip(self.qkv, self.out, self.mlp, strict=True):
            q, k, v = (part.unflatten(-1, (self.n_head, -1)).transpose(1, 2) for part in qkv(x).chunk(3, -1))
            x = x + out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
            x = x + mlp(x)
        return self.norm(x)

    def forward(self, ids: Tensor, targets: Tensor | None = None) -> Tensor:
        logits = F.linear(self.hidden(ids, self.table()), self.table())
        return logits if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def usual_step(
    model: nn.Module, loss_of: Callable, cfg: Config, machine: Machine, optimizer: Optimizer | None = None
) -> Callable[[Tensor], None]:
    """The peers get fused AdamW too, so that the comparison does not rest on a switch that they forgot."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), cfg.lr, weight_decay=cfg.weight_decay, fused=True)

    def step(batch: Tensor) -> None:
        with machine.autocast():
            loss = loss_of(batch[:, :-1].contiguous(), batch[:, 1:].contiguous())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), cfg.grad_clip)
        optimizer.step()
        optimizer.zero_grad()

    return step


def plain_step(compiled: bool, cfg: Config, data: Data, machine: Machine) -> Callable[[Tensor], None]:
    model = PlainGPT(cfg, data.tokenizer.vocab_size).to(machine.device)
    return usual_step(model, torch.compile(model) if compiled else model, cfg, machine)


def transformers_step(cfg: Config, data: Data, machine: Machine) -> Callable[[Tensor], None]:
    from transformers import GPT2Config, GPT2LMHeadModel

    shape = dict(
        vocab_size=data.tokenizer.vocab_size, n_positions=cfg.block_size, n_embd=cfg.n_embd, n_layer=cfg.n_layer
    )
    like_ours = dict(activation_function="gelu", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
    rest = dict(n_head=cfg.n_head, bos_token_id=0, eos_token_id=0, attn_implementation="sdpa")
    model: nn.Module = GPT2LMHeadModel(GPT2Config.from_dict(shape | like_ours | rest))
    model.to(machine.device).train()
    return usual_step(model, lambda x, y: F.cross_entropy(model(x).logits.flatten(0, 1), y.flatten()), cfg, machine)
