"""A GPT, and an embedding table in which `walked` is E_walk + d_past + U_past (V_past^T E_walk).

FactoredEmbedding.from_vocab(tokens, forest, dim=64) also shares spelling, case and spaces, and scores best.
Read the GPT, its copy head and the affine table first. Then come the factored table, links to roots, and kernels.

This file needs only torch. To use it on its own:

    import torch
    from model import GPT, AffineEmbedding, GPTConfig
    tokens = [" walk", " walked", " talk", " talked", "."]  # any tokenizer's token strings, in order of id
    forest = {"parent": {"walked": ["verb.past", "walk"], "talked": ["verb.past", "talk"]}}  # or forest_v6.json
    embedding = AffineEmbedding.from_vocab(tokens, forest, dim=64, rank=8)
    model = GPT(GPTConfig(n_layer=2, n_head=2, n_embd=64, block_size=16), embedding)
    ids = torch.tensor([[0, 1, 4, 2, 3, 4]])
    model(ids[:, :-1], targets=ids[:, 1:]).backward()  # with targets it returns the loss: train as usual
    plain = model.fold()  # the same model over an ordinary nn.Embedding
    logits = plain(ids)  # [1, 6, 5]
"""

import copy
import math
import random
import sys
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

STD = 0.02  # of the tables' random start, and of GPT-2's weights, so that positions start no louder than words
EPSILON = 1e-6  # of RMSNorm; torch's own depends on the precision
ROTARY_BASE = 10000.0

Vocabulary = Sequence[str] | Mapping[str, int]  # token strings in order of id, or a dict from string to id
Forest = Mapping[str, Any]  # {"parent": {"walked": ["verb.past", "walk"]}}
Turn = tuple[Tensor, Tensor]  # the cosines and sines of rotary positions
Links = dict[int, tuple[str, int]]  # word -> (slot, the word that it inflects)
Parts = dict[Hashable, float]  # the vectors that make up a token, with their weights


# ---- The GPT ----


@dataclass(frozen=True)
class GPTConfig:
    """The trunk: all of the model but its table. The vocabulary's size is the table's."""

    n_layer: int = 6
    n_head: int = 6
    n_embd: int = 384
    block_size: int = 512
    trunk: str = "gpt2"  # or modern
    copy: int = 0  # how many earlier tokens the copy head sees; 0 for no copy head
    dropout: float = 0.0  # of the input, and of what each block adds to it
    table_dropout: float = 0.0  # of a factored table's parts, or of any other table's entries

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> "GPTConfig":
        """From settings that have these names, and others."""
        return cls(**{field.name: values[field.name] for field in fields(cls)})

    @property
    def n_hidden(self) -> int:
        """The MLP's width. A modern one has three matrices for GPT-2's two, so it is two thirds as wide."""
        return 4 * self.n_embd if self.trunk == "gpt2" else 32 * math.ceil(8 / 3 * self.n_embd / 32)


class GPT(nn.Module):
    """A GPT whose head is its embedding. The embedding is used as it comes, never initialised again."""

    def __init__(self, config: GPTConfig, embedding: "ComputedEmbedding | nn.Embedding") -> None:
        super().__init__()
        if embedding.embedding_dim != config.n_embd or config.n_embd % config.n_head:
            raise ValueError(f"n_embd must be the embedding's width, {embedding.embedding_dim}, and divide by n_head")
        self.config = config
        self.embedding = embedding
        self.cross_entropy: Callable[..., tuple[Tensor, Tensor]] = cross_entropy  # a trainer may put in a faster one
        self.norm: nn.Module
        if config.trunk == "gpt2":
            self.position = nn.Parameter(STD * torch.randn(config.block_size, config.n_embd))
            self.blocks = nn.Sequential(*[Block(config) for _ in range(config.n_layer)])
            self.norm = nn.LayerNorm(config.n_embd)
        elif config.trunk == "modern":
            self.blocks = nn.Sequential(*[ModernBlock(config) for _ in range(config.n_layer)])
            self.norm = nn.RMSNorm(config.n_embd, EPSILON)
        else:
            raise ValueError(f"unknown trunk {config.trunk!r}; choose gpt2 or modern")
        self.copy_head = CopyHead(config.n_embd, config.copy) if config.copy else None

    def table(self) -> Tensor:
        """[V, d]. What dropout leaves out of it is missing from the input and the head alike."""
        dropout = self.config.table_dropout if self.training else 0.0
        if dropout and type(self.embedding) is FactoredEmbedding:
            return self.embedding.table(dropout)
        table = self.embedding.table() if isinstance(self.embedding, ComputedEmbedding) else self.embedding.weight
        return drop(table, dropout)

    def hidden(self, ids: Tensor, table: Tensor) -> Tensor:
        length = ids.shape[1]
        if length > self.config.block_size:
            raise ValueError(f"{length} tokens do not fit the context: block_size is {self.config.block_size}")
        x = F.embedding(ids, table)  # [B, T, d]
        if self.config.trunk == "gpt2":
            x = x + self.position[:length]
        return self.norm(self.blocks(drop(x, self.config.dropout * self.training)))

    def forward(self, ids: Tensor, targets: Tensor | None = None, table: Tensor | None = None) -> Tensor:
        """The logits [B, T, V], or with `targets` the mean loss in nats. A negative target is padding, and is left out.

        The logits are the usual head's; `probabilities` adds the copy head. Pass `table` to share it between calls.
        """
        if table is None:
            table = self.table()
        h = self.hidden(ids, table)
        if targets is None:
            return h @ table.T
        return self.head_loss(h, table, targets)

    def head_loss(self, h: Tensor, table: Tensor, targets: Tensor) -> Tensor:
        """The usual head's loss, plus the copy head's. That does not reach the logits, so they stay a whole model."""
        loss, nats = self.cross_entropy(h.flatten(0, -2), table, targets.flatten())
        if self.copy_head is None:
            return loss
        length = min(targets.shape[-1], self.config.block_size)
        h, targets, nats = (x.unfold(0, length, length) for x in (h.flatten(0, -2), targets.flatten(), nats))
        mixed = self.copy_head.nats(h.mT, targets, nats)
        return loss + (mixed * (targets >= 0)).sum() / (targets >= 0).sum().clamp(min=1)

    def probabilities(self, ids: Tensor) -> Tensor:
        """[B, T, V] of each next token, from both heads."""
        usual = self(ids).softmax(-1)
        if self.copy_head is None:
            return usual
        return self.copy_head.probabilities(self.hidden(ids, self.table()), ids.roll(-1, 1), usual)

    def fold(self) -> "GPT":
        """A copy that gives the same logits from a plain nn.Embedding."""
        if isinstance(self.embedding, ComputedEmbedding):
            return copy.deepcopy(self, {id(self.embedding): self.embedding.fold()})  # in every place that refers to it
        return copy.deepcopy(self)


def cross_entropy(h: Tensor, table: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Of `h @ table.T`: the mean over the targets that are not negative, and each target's own, without a gradient."""
    nats = F.cross_entropy(h @ table.T, targets.clamp(min=-1), ignore_index=-1, reduction="none")
    return nats.sum() / (targets >= 0).sum().clamp(min=1), nats.detach()


class Block(nn.Module):
    """GPT-2's block: LayerNorm, GELU and biases.

    To go on from tokens that it has read, a block takes an `attention` that remembers them, and the new places' `turn`.
    """

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        d = config.n_embd
        self.n_head, self.dropped_share = config.n_head, config.dropout
        self.attn_norm = nn.LayerNorm(d)
        self.qkv = nn.Linear(d, 3 * d)
        self.attn_out = nn.Linear(d, d)
        self.mlp_norm = nn.LayerNorm(d)
        self.mlp_in = nn.Linear(d, config.n_hidden)
        self.mlp_out = nn.Linear(config.n_hidden, d)
        residual = STD / math.sqrt(2 * config.n_layer)  # the stream starts no louder in a deeper model
        for layer, std in (self.qkv, STD), (self.attn_out, residual), (self.mlp_in, STD), (self.mlp_out, residual):
            nn.init.normal_(layer.weight, std=std)
            nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor, attention: Callable | None = None, turn: Turn | None = None) -> Tensor:
        q, k, v = self.qkv(self.attn_norm(x)).unflatten(-1, (3, self.n_head, -1)).unbind(2)  # [B, T, heads, d / heads]
        x = x + drop(self.attn_out((attention or attend)(q, k, v)), self.dropped_share * self.training)
        return x + drop(self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x)))), self.dropped_share * self.training)


class ModernBlock(nn.Module):
    """Qwen3's block: RMSNorm, normalised queries and keys, rotary positions, SwiGLU, and no biases."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        d = config.n_embd
        self.n_head, self.dropped_share = config.n_head, config.dropout
        self.attn_norm = nn.RMSNorm(d, EPSILON)
        self.qkv = nn.Linear(d, 3 * d, bias=False)
        self.q_norm = nn.RMSNorm(d // config.n_head, EPSILON)
        self.k_norm = nn.RMSNorm(d // config.n_head, EPSILON)
        self.attn_out = nn.Linear(d, d, bias=False)
        self.mlp_norm = nn.RMSNorm(d, EPSILON)
        self.mlp_gate = nn.Linear(d, config.n_hidden, bias=False)
        self.mlp_in = nn.Linear(d, config.n_hidden, bias=False)
        self.mlp_out = nn.Linear(config.n_hidden, d, bias=False)
        for layer in self.qkv, self.mlp_gate, self.mlp_in:  # these keep the size of their input
            nn.init.normal_(layer.weight, std=d**-0.5)
        for layer in self.attn_out, self.mlp_out:  # so that a block starts as the identity
            nn.init.zeros_(layer.weight)

    def forward(self, x: Tensor, attention: Callable | None = None, turn: Turn | None = None) -> Tensor:
        q, k, v = self.qkv(self.attn_norm(x)).unflatten(-1, (3, self.n_head, -1)).unbind(2)  # [B, T, heads, d / heads]
        q, k = self.q_norm(q.to(x.dtype)), self.k_norm(k.to(x.dtype))  # autocast leaves them in bf16
        turn = turn or rotation(q)
        q, k = rotate(q, turn), rotate(k, turn)
        x = x + drop(self.attn_out((attention or attend)(q, k, v)), self.dropped_share * self.training)
        h = self.mlp_norm(x).to(product_dtype(x))  # or autocast would convert it twice
        return x + drop(self.mlp_out(F.silu(self.mlp_gate(h)) * self.mlp_in(h)), self.dropped_share * self.training)


def rotation(x: Tensor) -> Turn:
    """Rotary positions for [B, T, heads, n]: columns i and i + n / 2 turn by an angle that grows with the position."""
    length, n_head, half = x.shape[1], x.shape[2], x.shape[3] // 2
    speeds = ROTARY_BASE ** -(torch.arange(half, device=x.device) / half)
    angles = torch.arange(length, device=x.device)[:, None, None] * speeds  # [T, 1, n / 2]
    cos, sin = (part.to(x.dtype).expand(-1, n_head, -1) for part in (angles.cos(), angles.sin()))  # broadcasts are slow
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, turn: Turn | None = None) -> Tensor:
    cos, sin = turn or rotation(x)
    return torch.addcmul(x * cos, x.roll(x.shape[3] // 2, -1), sin)


# ---- The copy head ----


class CopyHead(nn.Module):
    """A pointer: each earlier place votes for the token that followed it (Merity et al., 2016; Grave et al., 2017).

    A place shares out its trust by a softmax over the earlier places and itself. Its own share goes to the usual head.
    In all methods `h` is the GPT's last states [B, T, d], and `targets` the token that follows each [B, T].
    """

    WIDTH = 32  # of a query and a key
    MATCH = 4  # the longest run of equal tokens that is told from shorter ones

    def __init__(self, dim: int, memory: int) -> None:
        super().__init__()
        self.memory = memory  # a trainer may shorten it, so it is stored with the weights
        self.ask = nn.Linear(dim, self.WIDTH + 2 + self.MATCH + 1)  # a query, the gate, the slope, and the bonuses
        self.offer = nn.Linear(dim, 2 * self.WIDTH, bias=False)  # two keys: for the state before a token, and after it
        self.likeness = nn.Buffer(torch.zeros(()))  # the weight of the states' own product; see `forward`
        with torch.no_grad():  # at first, a place trusts near ones that are like it
            alike = torch.randn(self.WIDTH, dim) * 0.5 * dim**-0.5
            self.ask.weight.zero_()[: self.WIDTH] = self.offer.weight.zero_()[: self.WIDTH] = alike
            self.ask.bias.copy_(torch.tensor([0.0] * self.WIDTH + [4.0, -0.7, *range(self.MATCH + 1)]))

    def forward(self, h: Tensor, targets: Tensor, first: int = 0) -> Tensor:
        """[B, T - first, T]: the score that each place from `first` on gives to each place. Its own is the gate.

        Text that a model knows by heart teaches it little about copying. So `likeness` is left out of training, and is
        fitted on held-out text.
        """
        asked = self.ask(h[:, first:])
        query, gate, slope, bonuses = asked.split([self.WIDTH, 1, 1, self.MATCH + 1], -1)
        before, after = self.offer(h).chunk(2, -1)
        query, keys = query * self.WIDTH**-0.5, before + after.roll(-1, 1)
        if not self.training:
            query, keys = torch.cat([query, self.likeness * h[:, first:]], -1), torch.cat([keys, h], -1)
        scores = bonuses.to(h.dtype).gather(-1, self.matches(targets, first)) + query @ keys.mT
        scores.addcmul_(slope.to(h.dtype), by_distance(scores, lambda back: back.clamp(min=1).log()))
        scores.diagonal(first, 1, 2).copy_(gate[..., 0])
        return scores

    def matches(self, targets: Tensor, first: int) -> Tensor:
        """[B, T - first, T]: how many of the last tokens before two places are equal, up to MATCH."""
        n, tokens = self.MATCH, targets[:, :-1].int()
        mine, theirs = F.pad(tokens, (n, 0), value=-1)[:, first:], F.pad(tokens, (n, 0), value=-2)
        equal = ones_where_equal(mine, theirs)
        rows, columns = targets.shape[1] - first, targets.shape[1]
        length = equal[:, :rows, :columns]
        for i in range(1, n):  # from the earliest token on: one that differs starts the count again
            length = (length + 1) * equal[:, i : i + rows, i : i + columns]
        return length.long()

    def shares(self, scores: Tensor) -> Tensor:
        unseen = by_distance(scores, lambda back: torch.where((back < 0) | (back > self.memory), -math.inf, 0))
        return (scores + unseen).softmax(-1)

    def nats(self, h: Tensor, targets: Tensor, usual: Tensor) -> Tensor:
        """-ln p of the last targets, given the usual head's own nats for those."""
        first = h.shape[1] - usual.shape[1]
        shares = self.shares(self(h, targets, first))
        right = ones_where_equal(targets[:, first:].int(), targets.int())
        right.diagonal(first, 1, 2).zero_()  # a place has no vote of its own, and later ones have no share
        copied = (shares * right.to(shares.dtype)).sum(-1)
        own = shares.diagonal(first, 1, 2)
        return -torch.logaddexp((copied + 1e-30).log(), (own + 1e-30).log() - usual)

    def probabilities(self, h: Tensor, targets: Tensor, usual: Tensor) -> Tensor:
        """Of every token at the last places, given the usual head's. The very last target may be any token."""
        first = h.shape[1] - usual.shape[1]
        shares = self.shares(self(h, targets, first))
        own = shares.diagonal(first, 1, 2)[..., None]
        return (own * usual).scatter_add(-1, targets[:, None].expand_as(shares), shares.tril(first - 1))

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.memory)

    def set_extra_state(self, state: Tensor) -> None:
        self.memory = round(state.item())

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        state_dict.setdefault(prefix + "likeness", torch.zeros(()))  # the first stored heads have none
        super()._load_from_state_dict(state_dict, prefix, *rest)


def ones_where_equal(rows: Tensor, columns: Tensor) -> Tensor:
    """[B, rows, columns] of uint8. A view saves a copy, but torch 2.11 cannot compile one of booleans."""
    equal = rows[:, :, None] == columns[:, None]
    return equal.to(torch.uint8) if torch.compiler.is_compiling() else equal.view(torch.uint8)


def by_distance(scores: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """For each of the [..., last places, all places], a function of how far back the second place is."""
    rows, columns = scores.shape[-2:]
    values = function(torch.arange(columns - 1, -rows, -1, dtype=torch.float32, device=scores.device))
    backwards = torch.arange(rows - 1, -1, -1, device=scores.device)  # nine times as fast as flip(0)
    return values.to(scores.dtype).unfold(0, columns, 1).index_select(0, backwards)  # each diagonal has one value


# ---- The affine table ----


class ComputedEmbedding(nn.Module):
    """A table that is computed from shared parameters at each step, and folded when training is over.

    A table of your own sets `num_embeddings` and `embedding_dim`, and defines `table`.
    """

    num_embeddings: int
    embedding_dim: int

    def __init__(self) -> None:
        super().__init__()
        self.layout = Layout()

    def table(self) -> Tensor:
        """The [V, d] matrix that both the input and the head use."""
        raise NotImplementedError

    def vector_parameters(self) -> list[nn.Parameter]:
        """The parameters that move at the table's learning rate. Leave out matrices, which want the trunk's."""
        return list(self.parameters())

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.table())

    def fold(self) -> nn.Embedding:
        """A plain embedding with today's values and no operator left in it."""
        training = self.training
        table = self.eval().table().detach().clone()  # a table of your own may have dropout
        self.train(training)
        return nn.Embedding.from_pretrained(table, freeze=False)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self.layout.save(destination, prefix)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        self.layout.load(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class TiedHead(nn.Module):
    """The output layer of someone else's model, in place of an nn.Linear that shares the embedding's weight."""

    bias = None

    def __init__(self, embedding: ComputedEmbedding) -> None:
        super().__init__()
        self.embedding = embedding

    @property
    def weight(self) -> Tensor:
        return self.embedding.table()

    def forward(self, h: Tensor) -> Tensor:
        return F.linear(h, self.weight)  # [..., V]


def free_embedding(vocab_size: int, dim: int) -> nn.Embedding:
    """An ordinary table. After the same seed, AffineEmbedding starts each root from its row in this one."""
    return nn.Embedding.from_pretrained(STD * torch.randn(vocab_size, dim), freeze=False)


MODES = "translate", "linear", "affine", "rotate"  # translate has no U and V, and linear has no d
DERIVED = "suf.", "pre."  # how the name of a derivation's slot begins; any other slot is inflection
BLOCK = 32  # words of one slot are multiplied in blocks of this many, so that all slots share one batched product


class AffineEmbedding(ComputedEmbedding):
    """A [V, d] table in which only roots have rows, and each slot has one operator that all its words share."""

    def inflect(self, root: Tensor, slot: Tensor, mode: str) -> Tensor:
        """The formula, for blocks of words [blocks, BLOCK, d] that each have one slot."""
        word = root
        if mode != "translate":
            U, V = self.matrices(slot, mode)  # [blocks, d, rank]
            word = word + root @ V @ U.mT
        if mode != "linear":
            word = word + self.offsets(slot)  # [blocks, 1, d]
        return word

    def table(self) -> Tensor:
        index = self.layout.beside(self.E)
        rows: Tensor = self.E
        for start, end, mode in self.levels:  # the forms of roots, then the forms of those forms
            roots = F.embedding(index["parent"][start:end], rows)
            words = self.inflect(roots, index["slot"][start:end], mode)
            rows = torch.cat([rows, words.flatten(0, 1)])
        return rows.index_select(0, index["row"])  # unlike indexing, this has a deterministic gradient on a CPU

    def matrices(self, slot: Tensor, mode: str) -> tuple[Tensor, Tensor]:
        assert self.U is not None and self.V is not None
        U, V = orthogonal(self.U, self.V) if mode == "rotate" else (self.U, self.V)
        return U.index_select(0, slot - self.first_U), V.index_select(0, slot - self.first_U)

    def offsets(self, slot: Tensor) -> Tensor:
        assert self.d is not None
        return self.d.index_select(0, slot - self.first_d)[:, None]

    @property
    def weight(self) -> Tensor:
        return self.table()  # for code that expects an nn.Embedding

    def vector_parameters(self) -> list[nn.Parameter]:
        return [self.E] if self.d is None else [self.E, self.d]

    @classmethod
    def from_vocab(
        cls,
        tokens: Vocabulary,
        forest: Forest,
        dim: int,
        rank: int = 32,
        mode: str = "affine",
        shuffle_seed: int | None = None,
        derivation: str = "",
        verbose: bool = True,
    ) -> "AffineEmbedding":
        """Tie the inflected forms among `tokens` to their roots, or to wrong roots if `shuffle_seed` is given.

        A token that is no word of the forest, such as a special token or a part of a character, keeps its own row.
        `derivation` gives the forest's derivations a mode of their own, and confines the shuffle to them.
        """
        tokens = token_strings(tokens)
        words, links = find_links(tokens, forest)
        if shuffle_seed is not None:
            links = links | shuffle_roots(words, links, shuffle_seed, only=DERIVED if derivation else "")
        embedding = cls(len(tokens), len(words), links, dim, rank, mode, derivation)
        if verbose:
            print(f"tied {embedding.n_inflected:,} of {len(tokens):,} tokens to their roots", file=sys.stderr)
        return embedding

    def __init__(
        self, vocab_size: int, n_words: int, links: Links, dim: int, rank: int, mode: str, derivation: str = ""
    ) -> None:
        """The words are the tokens, and after them the roots that are no token."""
        super().__init__()
        derivation = derivation or mode
        if mode not in MODES or derivation not in MODES:
            raise ValueError(f"unknown mode in {mode, derivation}; choose from {', '.join(MODES)}")
        self.num_embeddings, self.embedding_dim, self.links = vocab_size, dim, links
        roots = [word for word in range(n_words) if word not in links]  # a root has no slot, hence no operator
        self.n_roots = len(roots)
        self.n_inflected = sum(word < vocab_size for word in links)

        # Inflection comes before derivation, so the slots that have a d are neighbours, as are those that have a U.
        names = {slot for slot, _ in links.values()}
        self.slots = sorted(names, key=lambda slot: (slot.startswith(DERIVED), slot))
        modes = [derivation if slot.startswith(DERIVED) else mode for slot in self.slots]
        with_d = [i for i, of_slot in enumerate(modes) if of_slot != "linear"]
        with_U = [i for i, of_slot in enumerate(modes) if of_slot != "translate"]
        self.first_d, self.first_U = min(with_d, default=0), min(with_U, default=0)
        self.lay_out(roots, modes)

        # Drawn in this order, whatever the mode, so that after one seed the modes start alike in all that they share.
        token_rows = torch.randn(vocab_size, dim)
        V = torch.randn(len(self.slots), dim, rank)[with_U]
        other_rows = torch.randn(n_words - vocab_size, dim)
        self.E = nn.Parameter(torch.cat([token_rows, other_rows])[roots].mul_(STD))  # [roots, d]
        self.d = nn.Parameter(torch.zeros(len(with_d), dim)) if with_d else None  # so a form starts as its root
        self.U = nn.Parameter(torch.zeros_like(V)) if with_U else None
        self.V = nn.Parameter(STD * V) if with_U else None

    def lay_out(self, roots: list[int], modes: list[str]) -> None:
        """Put the roots first, then blocks of words by depth and slot, so that a parent comes before its children."""
        slot_number = {slot: i for i, slot in enumerate(self.slots)}
        groups = defaultdict(list)
        for word, (name, _) in sorted(self.links.items()):
            groups[depth_of(word, self.links), slot_number[name]].append(word)
        row = {word: i for i, word in enumerate(roots)}
        parents: list[int] = []  # for each row after the roots, the row that it is computed from
        slots: list[int] = []  # for each block
        first_block: dict[tuple[int, str], int] = {}  # a level is the blocks of one depth and mode
        last_block: dict[tuple[int, str], int] = {}
        for (depth, slot), words in sorted(groups.items()):
            for word in words:
                row[word] = len(roots) + len(parents)
                parents.append(row[self.links[word][1]])
            parents += [0] * (-len(words) % BLOCK)  # fill the last block
            first_block.setdefault((depth, modes[slot]), len(slots))
            slots += [slot] * math.ceil(len(words) / BLOCK)
            last_block[depth, modes[slot]] = len(slots)
        self.levels = [(start, last_block[depth, mode], mode) for (depth, mode), start in first_block.items()]
        self.layout["parent"] = integers(parents).view(-1, BLOCK)
        self.layout["slot"] = integers(slots)
        self.layout["row"] = integers([row[word] for word in range(self.num_embeddings)])


# ---- The factored table ----

PARTS = "own", "spelling", "operators"  # what an ablation may leave out
SHARED = 4  # a piece of spelling gets a vector if this many tokens have it


class FactoredEmbedding(ComputedEmbedding):
    """A [V, d] table in which " Walked" is a sum x of vectors, plus U V^T x for its space, capital and inflection.

    The vectors are those of the root `walk`, the slot, the shape, the word's class and its spelling, and one of the
    token's own. A step moves them all, so they want a third of a free table's learning rate.
    """

    def table(self, dropout: float = 0.0) -> Tensor:
        """`dropout` leaves out that share of the parts, each for all the tokens that have it."""
        index = self.layout.beside(self.E)
        parts = self.E * drop(self.E.new_ones(len(self.E), 1), dropout) if dropout else self.E
        bags = index["bags.columns"], index["bags.starts"], index["bags.weights"]
        transposed = index["transposed.columns"], index["transposed.starts"], index["transposed.weights"]
        x = BagSum.apply(parts, *bags, *transposed).to(product_dtype(self.E))  # [V, d] the sum of each token's parts
        inner = (x @ self.V.T).mul_(index["applies"].to(x.dtype))  # [V, 3 * rank], 0 for an operator that it lacks
        return torch.addmm(x, inner, self.U).to(self.E.dtype)  # x + inner @ U

    @property
    def weight(self) -> Tensor:
        return self.table()  # for code that expects an nn.Embedding

    def vector_parameters(self) -> list[nn.Parameter]:
        return [self.E]

    def flops(self) -> int:
        """Of building the table and its gradient. torch's counter does not see the sums."""
        sums = 2 * len(self.layout["bags.columns"]) * self.embedding_dim
        products = 2 * 2 * self.num_embeddings * self.U.numel()
        return 2 * sums + 3 * products

    @classmethod
    def from_vocab(
        cls,
        tokens: Vocabulary,
        forest: Forest,
        dim: int,
        rank: int = 16,
        shuffle_seed: int | None = None,
        without: Collection[str] = (),
        more: Sequence[Parts] = (),
    ) -> "FactoredEmbedding":
        """Factor any tokenizer's tokens. `shuffle_seed` gives inflected words wrong roots; an empty forest, none.

        `more` has further parts for each token, such as {("lemma", "walk"): 0.8}.
        """
        if not set(without) <= set(PARTS):
            raise ValueError(f"unknown part in {without}; choose from {', '.join(PARTS)}")
        strings = token_strings(tokens)
        shapes = [shape_of(token) for token in strings]
        lowered = str.maketrans(forest.get("cases", {}))  # the capitals that the text lowers otherwise than Python does
        bare = [entry_of(token.translate(lowered)) for token in strings]  # " Walked" and "walked" are one word
        words, links = find_links(list(dict.fromkeys(bare)), forest)
        tied = links if shuffle_seed is None else shuffle_roots(words, links, shuffle_seed)
        number = {word: i for i, word in enumerate(words)}
        slots = [links[number[word]][0] if number[word] in links else "" for word in bare]
        classes = defaultdict(set)  # `walk` inflects as a noun and as a verb
        for slot, parent in forest.get("parent", {}).values():
            classes[parent].add(slot.partition(".")[0])

        def all_parts() -> Iterator[Parts]:
            spellings = ({} for _ in strings) if "spelling" in without else spelling_of(strings)
            for i, parts in enumerate(spellings):
                word, slot, (space, case) = bare[i], slots[i], shapes[i]
                parts["root", words[root_of(number[word], tied)]] = 1
                parts["shape", space, case, word.isalpha(), word.isdigit()] = 1
                if slot:
                    parts["slot", slot] = 1
                true_root = words[root_of(number[word], links)]  # the null leaves the class true
                if true_root in classes:
                    parts["class", slot, space, case, *sorted(classes[true_root])] = 0.5
                if "own" not in without:
                    parts["own", i] = 0.5
                yield parts | more[i] if more else parts

        operators = []  # each token's three: a leading space, a capital, an inflection
        for (space, case), slot in zip(shapes, slots, strict=True):
            operators.append([space != "", case == "capitalize", slot != ""])
        return cls(all_parts(), integers(operators), dim, 0 if "operators" in without else rank)

    def __init__(self, parts: Iterable[Parts], operators: Tensor, dim: int, rank: int) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = len(operators), dim
        self.n_inflected = int(operators[:, -1].sum())
        self.layout["applies"] = operators.repeat_interleave(rank, 1).float()
        self.row = self.lay_out(parts)  # part -> its row in E
        roots = [row for part, row in self.row.items() if part[0] == "root"]
        self.n_roots = len(roots)

        # Roots and V start at random. All other vectors, and U, start at zero.
        V = torch.empty(self.layout["applies"].shape[1], dim)  # [3 * rank, d]: transposed, for speed
        V.copy_(STD * torch.randn(dim, len(V)).T)
        E = torch.zeros(max(self.row.values()) + 1, dim)  # [rows, d]
        for start in range(0, len(roots), 4096):  # a few at a time, to spare memory
            some = roots[start : start + 4096]
            E[some] = STD * torch.randn(len(some), dim)
        self.E = nn.Parameter(E)
        self.U = nn.Parameter(torch.zeros_like(V))
        self.V = nn.Parameter(V)

    def lay_out(self, parts: Iterable[Parts]) -> dict[Any, int]:
        """Give each part a row, and store the sparse [V, rows] matrix of weights, by token and by row."""
        number: dict[Any, int] = {}  # of each part
        columns, weights, counts = array("q"), array("d"), []  # flat, since there are millions
        for of_token in parts:
            columns.extend([number.setdefault(part, len(number)) for part in of_token])
            weights.extend(of_token.values())
            counts.append(len(of_token))
        part_ids = torch.frombuffer(columns, dtype=torch.long)
        token_ids = torch.repeat_interleave(integers(counts))

        # Parts of the very same tokens would only ever move together, so they share a row.
        members = iter(token_ids[part_ids.argsort(stable=True)].tolist())
        groups: dict[tuple[int, ...], int] = {}
        group_of = [groups.setdefault(tuple(islice(members, n)), len(groups)) for n in part_ids.bincount().tolist()]
        order = list(range(len(groups)))
        random.Random(0).shuffle(order)  # or the common parts come first, and one thread sums most of the gradient
        row_of = integers(order).argsort()
        del members, groups

        # A token's weight for a row is the sum of those of the row's parts.
        pairs, place = (integers(group_of)[part_ids] * len(counts) + token_ids).unique(return_inverse=True)
        values = place.bincount(torch.frombuffer(weights, dtype=torch.double)).float()
        token_ids, rows = pairs % len(counts), row_of[pairs // len(counts)]
        for name, outputs, inputs in ("bags", token_ids, rows), ("transposed", rows, token_ids):
            by_output, sizes = outputs.argsort(stable=True), outputs.bincount()
            self.layout[f"{name}.columns"] = inputs[by_output]
            self.layout[f"{name}.starts"] = sizes.cumsum(0) - sizes
            self.layout[f"{name}.weights"] = values[by_output]
        return dict(zip(number, row_of[integers(group_of)].tolist(), strict=True))


def spelling_of(tokens: Sequence[str]) -> Iterator[Parts]:
    """Each token's runs of 3 to 5 letters, and its first and last one or two, with their weights."""

    def runs_of(word: str) -> set[str]:
        marked = f"<{word}>"  # so that a run at the word's edge differs from one inside it
        return {marked[i : i + n] for n in (3, 4, 5) for i in range(len(marked) - n + 1)}

    def edges_of(token: str, word: str) -> list[tuple[str, str]]:
        space = int(token.startswith(SPACES))
        sizes = [n for n in (1, 2) if n <= len(word)]
        starts = [("first", token[: space + n]) for n in sizes]  # these keep the space and the case
        return starts + [("last", word[-n:]) for n in sizes]

    words = [entry_of(token) for token in tokens]
    count: Counter[Hashable] = Counter()
    for token, word in zip(tokens, words, strict=True):
        count.update([*runs_of(word), *edges_of(token, word)])
    common = {piece for piece, n in count.items() if n >= SHARED}
    count.clear()
    for token, word in zip(tokens, words, strict=True):
        runs = sorted(runs_of(word) & common)
        parts: Parts = dict.fromkeys(runs, len(runs) ** -0.5) if runs else {}  # together, as loud as one vector
        yield parts | {edge: 0.5 for edge in edges_of(token, word) if edge in common}


# ---- Linking tokens to their roots ----

SPACES = " ", "Ġ", "▁"  # a leading space as tiktoken, byte-level BPE and SentencePiece write it
CASES = {"lower": str.lower, "capitalize": str.capitalize, "upper": str.upper}
MAX_CHAIN = 100  # links from a word to its root

# Byte-level BPE writes a visible byte as the character of that number, and the others as characters from 256 up.
VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
INVISIBLE = [byte for byte in range(256) if byte not in VISIBLE]
BYTE_OF = {chr(byte): byte for byte in VISIBLE} | {chr(256 + i): byte for i, byte in enumerate(INVISIBLE)}


def token_strings(tokens: Vocabulary) -> list[str]:
    """The text of each id. A byte-level vocabulary is decoded, so that `ĠpÃ¤ivÃ¤t` is ` päivät`."""
    if isinstance(tokens, Mapping):
        by_id = {i: token for token, i in tokens.items()}
        tokens = [by_id.get(i, "") for i in range(max(by_id) + 1)]
    first = Counter(token[:1] for token in tokens)
    if first["Ġ"] <= first[" "] + first["▁"]:
        return list(tokens)
    strings = []
    for token in tokens:
        if all(character in BYTE_OF for character in token):  # a special token may have others
            token = bytes(BYTE_OF[character] for character in token).decode(errors="replace")
        strings.append(token)
    return strings


def shape_of(token: str) -> tuple[str, str]:
    """A token's leading space, and the name of its case ("" if it is mixed)."""
    space = token[0] if token.startswith(SPACES) else ""
    word = token.removeprefix(space)
    for case, apply in CASES.items():
        if apply(word) == word:
            return space, case
    return space, ""


def entry_of(token: str) -> str:
    """A token as a dictionary lists it: with no space, in lower case, and with its accents composed."""
    word = token[1:] if token.startswith(SPACES) else token
    return unicodedata.normalize("NFC", word.lower())


def find_links(tokens: Sequence[str], forest: Forest) -> tuple[list[str], Links]:
    """Link " Walked" to " Walk", keeping space and case. Returns the tokens, then the parents that they lack."""
    if forest and "parent" not in forest:
        raise ValueError('a forest is {"parent": {"walked": ["verb.past", "walk"]}}, or {} for none')
    entries, cases = forest.get("parent", {}), forest.get("cases", {})
    lowered, raised = str.maketrans(cases), str.maketrans({small: capital for capital, small in cases.items()})
    words = list(tokens)
    number: dict[str, int] = {}
    for i, word in enumerate(words):
        number.setdefault(word, i)
    links: Links = {}
    taken = set()
    for i, word in enumerate(words):  # grows as it goes, so that a chain is followed to its root
        space, case = shape_of(word)
        entry = entry_of(word.translate(lowered))
        if entry not in entries or not case:
            continue
        slot, lemma = entries[entry]
        n_capitals = {"lower": 0, "capitalize": 1, "upper": len(lemma)}[case]
        parent = space + CASES[case](lemma[:n_capitals].translate(raised) + lemma[n_capitals:])
        if not unicodedata.is_normalized("NFC", word):
            parent = unicodedata.normalize("NFD", parent)  # as the text has it
        if parent == word:
            continue  # the two differ only in case
        if (slot, parent) in taken:
            continue  # `was` and `were` would get one vector, and could never be told apart: the later stays a root
        taken.add((slot, parent))
        if parent not in number:
            number[parent] = len(words)
            words.append(parent)
        links[i] = (slot, number[parent])
    return words, links


def depth_of(word: int, links: Links) -> int:
    """How many links lead from a word to its root."""
    for depth in range(MAX_CHAIN + 1):
        if word not in links:
            return depth
        word = links[word][1]
    raise ValueError(f"the dictionary has a cycle, or a chain of over {MAX_CHAIN} links")


def root_of(word: int, links: Links) -> int:
    for _ in range(depth_of(word, links)):
        word = links[word][1]
    return word


def shuffle_roots(words: Sequence[str], links: Links, seed: int, only: str | tuple[str, ...] = "") -> Links:
    """The null: each word takes the parent of another in its slot. Space, case and depth stay, so only meaning goes."""
    groups = defaultdict(list)
    for word, (slot, _) in links.items():
        if slot.startswith(only):
            groups[slot, depth_of(word, links), shape_of(words[word])].append(word)
    rng = random.Random(seed)
    shuffled = {}
    for group in groups.values():
        rng.shuffle(group)
        for i, word in enumerate(group):  # in a ring, so that none keeps its own
            shuffled[word] = links[group[i - 1]]
    return shuffled


# ---- Kernels: plain computations, arranged for speed or memory. Tests hold each to its plain form. ----

BAND = 128  # queries that attend at once on a CPU


def product_dtype(x: Tensor) -> torch.dtype:
    """The precision in which autocast would multiply `x`."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else x.dtype


def drop(x: Tensor, share: float) -> Tensor:
    """Dropout. On a CPU, torch's own is slow to draw, so here one number of 64 bits serves four entries."""
    if not share or not x.is_cpu or x.numel() % 4 or torch.compiler.is_compiling():
        return F.dropout(x, share) if share else x
    draws = torch.empty(x.numel() // 4, dtype=torch.long).random_(-(2**63), None).view(torch.int16).view(x.shape)
    kept = (draws >= round(2**16 * share) - 2**15).view(torch.uint8)  # which converts faster than bool
    return x * kept.to(x.dtype).div_(1 - share)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention: [B, T, heads, d / heads] -> [B, T, d]."""
    length, dtype = q.shape[1], product_dtype(q)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    unfused = q.is_cpu and dtype == torch.bfloat16  # where torch's fused kernel is the slower way
    if not unfused and (not q.is_cpu or length <= BAND):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    # On a CPU that kernel also computes much of the future before it masks it, so a band of queries gets no later keys.
    kernel = attend_unfused if unfused else F.scaled_dot_product_attention
    mask = q.new_full((length, length), -math.inf).triu(1)
    bands = []
    for start in range(0, length, BAND):
        end = start + BAND
        bands.append(kernel(q[:, :, start:end], k[:, :, :end], v[:, :, :end], mask[start:end, :end]).transpose(1, 2))
    return torch.cat(bands, 1).flatten(2)


def attend_unfused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """[B, heads, T, n], as a product, a softmax and a product, in bf16."""
    queries, keys, values = (x.bfloat16().flatten(0, 1) for x in (q, k, v))
    scores = torch.baddbmm(mask.bfloat16(), queries, keys.mT, alpha=q.shape[-1] ** -0.5)
    return (scores.softmax(-1) @ values).unflatten(0, q.shape[:2])


class BagSum(torch.autograd.Function):
    """A fixed sparse matrix times `x`. Its gradient is the transposed product; torch's own would sort at each step."""

    @staticmethod
    def forward(x: Tensor, columns: Tensor, starts: Tensor, weights: Tensor, *transposed: Tensor) -> Tensor:
        if x.is_mps:  # which has embedding_bag only from torch 2.10 on
            rows = torch.searchsorted(starts, torch.arange(len(columns), device=x.device), right=True) - 1
            return x.new_zeros(len(starts), x.shape[1]).index_add_(0, rows, x[columns] * weights[:, None])
        return F.embedding_bag(columns, x.detach(), starts, mode="sum", per_sample_weights=weights.to(x.dtype))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[4:], *inputs[1:4])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return BagSum.apply(grad.contiguous(), *ctx.saved_tensors), *[None] * 6

    @staticmethod
    def vmap(info: Any, in_dims: tuple, *inputs: Any) -> tuple:
        sums = []
        for i in range(info.batch_size):
            example = [x if dim is None else x.select(dim, i) for x, dim in zip(inputs, in_dims, strict=True)]
            sums.append(BagSum.apply(*example))
        return torch.stack(sums), 0


def orthogonal(U: Tensor, V: Tensor) -> tuple[Tensor, Tensor]:
    """(U', V') such that I + U' V'^T is a rotation: the Cayley transform of U V^T - V U^T, which is I at U = 0."""
    left, right = torch.cat([U, V], -1), torch.cat([V, -U], -1)
    with torch.autocast(U.device.type, enabled=False):  # by Woodbury's identity, only 2r x 2r is inverted
        core = torch.eye(left.shape[-1], dtype=U.dtype, device=U.device) - right.mT @ left / 2
        return left @ torch.linalg.inv_ex(core)[0], right


def integers(values: list) -> Tensor:
    return torch.tensor(values, dtype=torch.long, device="cpu")  # real numbers, even while a model is built on meta


class Layout(dict[str, Tensor]):
    """A table's fixed indices and weights. As buffers, they would be averaged, rounded or emptied with the model."""

    def beside(self, parameter: Tensor) -> "Layout":
        for name, value in self.items():
            if value.device != parameter.device and not parameter.is_meta:
                with torch.inference_mode(False):  # training may follow
                    self[name] = value.to(parameter.device)
        return self

    def save(self, state: dict[str, Tensor], prefix: str) -> None:
        for name, value in self.items():
            state[prefix + name] = value.clone()

    def load(self, state: dict[str, Tensor], prefix: str) -> None:
        for name, value in self.items():
            stored = state.pop(prefix + name, value)
            if stored.shape != value.shape:
                raise RuntimeError("these weights are of a table with other tokens or another dictionary")
            if stored.is_floating_point() and not value.is_floating_point():  # the state is an average of several
                stored = stored.round()
            self[name] = stored.to(value, copy=True)
