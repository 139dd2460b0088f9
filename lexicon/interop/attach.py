"""The factored table in someone else's model: attach it, train, and fold it away.

The host keeps its own layers and rows. Their `weight` reads as those rows plus a shared table that starts at zero.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from lexicon.model import ComputedEmbedding, FactoredEmbedding, token_strings

SHARED_RATE = 1 / 3  # a step moves all of a token's shared vectors at once
PADDING = 128  # rows that a model may have beyond its tokens. A large one may have 2%


def attach(model: nn.Module, tokens: Any, forest: Mapping[str, Any] | None = None, rank: int = 16) -> nn.Module:
    """Let the model's tokens share spelling, case and spaces, and with a `forest`, roots. The logits stay as they are.

    `tokens` is a list of strings in order of id, a dict from string to id, or a transformers or tiktoken tokenizer.
    """
    if attached(model):
        raise ValueError("a table is attached to this model already")
    strings = strings_of(tokens)
    embedding, head = find_layers(model, len(strings))
    if len(strings) > embedding.num_embeddings:
        raise ValueError(f"{len(strings):,} tokens do not fit the model's {embedding.num_embeddings:,} rows")
    if embedding.num_embeddings - len(strings) > max(PADDING, 0.02 * len(strings)):
        sizes = f"{len(strings):,} tokens cannot be those of the model's {embedding.num_embeddings:,} rows"
        raise ValueError(f"{sizes}; pass the model's own tokenizer, or build the model with vocab_size={len(strings)}")
    tied: list[Any] = [module for module in model.modules() if module._parameters.get("weight") is embedding.weight]
    tied.remove(embedding)  # the head, if it is tied, and an encoder's or a decoder's own name for the embedding
    for layer in dict.fromkeys([embedding, *tied, head or embedding]):
        rows: Any = layer._parameters["weight"]
        if layer not in tied:
            padded = (strings + [""] * len(rows))[: len(rows)]
            with torch.random.fork_rng(devices=[]):  # the host's own random numbers stay as they would have been
                shared = FactoredEmbedding.from_vocab(padded, forest or {}, rows.shape[1], rank, without=["own"])
            nn.init.zeros_(shared.E)
            layer.shared = shared.to(rows.device, rows.dtype)
        vars(layer).update(owner=embedding if layer in tied else layer, this_pass=None, generating=False)
        layer.__class__ = attached_class(layer.__class__)
    before, after = model.register_forward_pre_hook(begin_pass), model.register_forward_hook(end_pass, always_call=True)
    vars(embedding)["hooks"] = before, after
    if hasattr(model, "generate"):
        vars(model)["generate"] = partial(generate, model, vars(model).get("generate"))
    return model


def parameter_groups(model: nn.Module, lr: float) -> list[dict[str, Any]]:
    """For AdamW and its kin. A factored table's vectors get a third of `lr`, and all other parameters get `lr`."""
    tables = [module for module in model.modules() if isinstance(module, FactoredEmbedding)]
    shared = {id(p) for table in tables for p in table.vector_parameters()}
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if id(p) not in shared], "lr": lr},
        {"params": [p for p in trained if id(p) in shared], "lr": lr * SHARED_RATE},
    ]
    return [group for group in groups if group["params"]]


@torch.no_grad()
def fold(model: nn.Module) -> nn.Module:
    """Add the shared table to the host's rows, and take it away: the host's own layers again, with the same logits."""
    layers = attached(model)
    if not layers and any(isinstance(module, ComputedEmbedding) for module in model.modules()):
        raise ValueError("this model's table is its embedding, and was not attached; use the table's own fold()")
    for layer in layers:
        if layer.owner is layer:
            layer.rows.copy_(layer.table())
            del layer.shared
        for hook in vars(layer).pop("hooks", ()):
            hook.remove()
        for name in "owner", "this_pass", "generating":
            del vars(layer)[name]
        layer.__class__ = layer.host_class
    for host in model.modules():
        if getattr(wrapped := vars(host).get("generate"), "func", None) is generate:
            del vars(host)["generate"]
            if original := wrapped.args[1]:  # type: ignore[union-attr]
                vars(host)["generate"] = original
    return model


def strings_of(tokens: Any) -> list[str]:
    if hasattr(tokens, "get_vocab"):  # transformers, or tokenizers
        return token_strings(tokens.get_vocab())
    if hasattr(tokens, "decode_single_token_bytes"):  # tiktoken
        strings = [""] * tokens.n_vocab
        for i in range(tokens.n_vocab):
            with suppress(KeyError):  # its ids may have gaps
                strings[i] = tokens.decode_single_token_bytes(i).decode(errors="replace")
        return strings
    return token_strings(getattr(tokens, "tokens", tokens))


def find_layers(model: Any, n_tokens: int) -> tuple[Any, Any]:
    """The layer that reads the tokens, and the one that predicts them, if there is one."""
    if hasattr(model, "get_input_embeddings"):
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    else:
        linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
        tables = [m for m in model.modules() if isinstance(m, nn.Embedding) and m.num_embeddings >= n_tokens]
        tied = [table for table in tables if any(linear.weight is table.weight for linear in linears)]
        embedding = min(tied or tables, key=lambda table: table.num_embeddings, default=None)
        heads = [linear for linear in linears if embedding and linear.weight.shape == embedding.weight.shape]
        head = heads[-1] if heads else None
    if not isinstance(embedding, nn.Embedding) or not isinstance(head, nn.Linear | None):
        raise ValueError(f"attach needs an nn.Embedding with a row for each of {n_tokens:,} tokens, and a linear head")
    return embedding, head


def attached(model: nn.Module) -> list["Attached"]:
    return [module for module in model.modules() if isinstance(module, Attached)]


def begin_pass(model: nn.Module, *_: Any) -> None:
    for layer in attached(model):
        if not layer.generating:
            layer.this_pass = []


def end_pass(model: nn.Module, *_: Any) -> None:
    for layer in attached(model):
        if not layer.generating:
            layer.this_pass = None


def generate(model: Any, original: Callable | None, /, *args: Any, **kwargs: Any) -> Any:
    """The host's `generate`, under which the table is built once. `original` is one that the instance had."""
    layers = attached(model)
    for layer in layers:
        layer.this_pass, layer.generating = [], True
    try:
        return original(*args, **kwargs) if original else type(model).generate(model, *args, **kwargs)
    finally:
        for layer in layers:
            layer.this_pass, layer.generating = None, False


class Attached(nn.Module):
    """What a host's layer becomes. Its state_dict has the folded weight, so a stock model loads it as it is."""

    host_class: type
    owner: "Attached"  # the layer that has the shared table: this one, or for a tied head, the embedding
    shared: FactoredEmbedding
    this_pass: list[Tensor] | None  # during a forward pass of the host: the table, once it has been built
    generating: bool  # then all of the host's passes count as one

    @property
    def rows(self) -> Any:
        return self._parameters["weight"]

    def table(self) -> Tensor:
        return self.rows + self.owner.shared.table()

    @property
    def weight(self) -> Tensor:
        owner = self.owner
        if owner.this_pass and (owner.this_pass[0].requires_grad or not torch.is_grad_enabled()):
            return owner.this_pass[0]
        table: Any = owner.table()  # outside a pass nothing is kept, since a write to `.data` would leave no trace
        if not torch.compiler.is_compiling():
            table._is_param = table.is_attached = True  # tie_weights wants a Parameter
        if owner.this_pass is not None:
            owner.this_pass = [table]
        return table

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and getattr(value, "is_attached", False):
            return  # the head is being tied to the embedding again
        if name == "weight" or (name in ("num_embeddings", "out_features") and value != len(self.rows)):
            raise ValueError("a table is attached, so the rows cannot be resized or replaced; lexicon.fold() it first")
        super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.owner is self:
            destination[prefix + "rows"] = destination[prefix + "weight"]  # for an exact resume
        with torch.no_grad():
            destination[prefix + "weight"] = self.weight.detach()

    @torch.no_grad()
    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        if prefix + "rows" in state:
            state[prefix + "weight"] = state.pop(prefix + "rows")
        elif prefix + "weight" in state and self.owner is self:  # a stock model's weights: nothing is shared yet
            nn.init.zeros_(self.shared.E)
            state.update(self.shared.state_dict(prefix=prefix + "shared."))
        elif prefix + "weight" in state:  # a tied head's copy of the folded weight
            stored = state[prefix + "weight"].to(self.rows)
            loaded = stored.shape == self.rows.shape and torch.allclose(stored, self.table(), 0.01, 1e-4)
            state[prefix + "weight"] = self.rows if loaded else stored - self.owner.shared.table()
        super()._load_from_state_dict(state, prefix, *rest)

    def _replicate_for_data_parallel(self) -> Any:
        raise ValueError("nn.DataParallel cannot copy an attached table; use torchrun, or one GPU")

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return blank_layer, (self.host_class,), vars(self)


@cache
def attached_class(host_class: Any) -> Any:
    return type(host_class.__name__, (Attached, host_class), {"host_class": host_class})


def blank_layer(host_class: type) -> Attached:
    return object.__new__(attached_class(host_class))
