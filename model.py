"""A GPT, and an embedding table in which `walked` is E_walk + d_past + U_past (V_past^T E_walk).

FactoredEmbedding.from_vocab(tokens, forest, dim=64) also shares spelling, case and spaces, and scores best.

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
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

STD = 0.02  # of every random initial weight, so that positions start no louder than words
MODES = {"translate": "d", "linear": "UV", "affine": "dUV", "rotate": "dUV"}  # the parameters that each slot gets
DERIVED = ("suf.", "pre.")  # how the name of a derivation's slot begins; any other slot is inflection
SPACES = (" ", "Ġ", "▁")  # a leading space as tiktoken, byte-level BPE and SentencePiece write it
BLOCK = 32  # words of one slot are multiplied in blocks of this many, so that all slots share one batched product
PARTS = "own", "spelling", "operators"  # what an ablation may leave out of FactoredEmbedding
SHARED = 4  # a run of letters gets a vector if this many tokens have it
BAND = 128  # queries that attend at once on a CPU

Links = dict[int, tuple[str, int]]  # word -> (slot, the word that it inflects)


def free_embedding(vocab_size: int, dim: int) -> nn.Embedding:
    """An ordinary table. After the same seed, AffineEmbedding starts each root from its row in this one."""
    return nn.Embedding.from_pretrained(STD * torch.randn(vocab_size, dim), freeze=False)


def product_dtype(x: Tensor) -> torch.dtype:
    """The precision in which autocast would multiply `x`."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def shape_of(token: str) -> tuple[str, str]:
    """A token's leading space, and the method of `str` that gives it its case ("" if none does)."""
    word = token[1:] if token.startswith(SPACES) else token
    case = next((case for case in ("lower", "capitalize", "upper") if getattr(word, case)() == word), "")
    return token.removesuffix(word), case


def find_links(tokens: Sequence[str], forest: Mapping[str, Any]) -> tuple[list[str], Links]:
    """Link " Walked" to " Walk", keeping space and case. Returns the tokens, then the parents that they lack."""
    words, links, taken = list(tokens), {}, set()
    index = {word: i for i, word in reversed(list(enumerate(words)))}
    for i, word in enumerate(words):  # grows as it goes, so that a chain is followed to its root
        space, case = shape_of(word)
        link = forest["parent"].get(word.removeprefix(space).lower())
        if link is None or not case:
            continue
        slot, parent = link[0], space + getattr(link[1], case)()
        if (slot, parent) in taken:
            continue  # `was` and `were` would get one vector, and could never be told apart: the later stays a root
        taken.add((slot, parent))
        if parent not in index:
            index[parent] = len(words)
            words.append(parent)
        links[i] = (slot, index[parent])
    return words, links


def depth_of(word: int, links: Links) -> int:
    for depth in range(len(links) + 1):
        if word not in links:
            return depth
        word = links[word][1]
    raise ValueError("the dictionary has a cycle")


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
    rng, shuffled = random.Random(seed), {}
    for group in groups.values():
        rng.shuffle(group)
        shuffled.update({word: links[group[i - 1]] for i, word in enumerate(group)})
    return shuffled


def orthogonal(U: Tensor, V: Tensor) -> tuple[Tensor, Tensor]:
    """(U', V') such that I + U' V'^T is a rotation: the Cayley transform of U V^T - V U^T, which is I at U = 0."""
    left, right = torch.cat([U, V], -1), torch.cat([V, -U], -1)
    with torch.autocast(U.device.type, enabled=False):  # by Woodbury's identity, only 2r x 2r is inverted
        core = torch.eye(left.shape[-1], dtype=U.dtype, device=U.device) - right.mT @ left / 2
        return left @ torch.linalg.inv_ex(core)[0], right


class ComputedEmbedding(nn.Module):
    """A table that is computed from shared parameters at each step, and folded when training is over."""

    num_embeddings: int
    embedding_dim: int

    def table(self) -> Tensor:
        """The [V, d] matrix that both the input and the head use."""
        raise NotImplementedError

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.table())

    def fold(self) -> nn.Embedding:
        """A plain embedding with today's values and no operator left in it."""
        return nn.Embedding.from_pretrained(self.table().detach(), freeze=False)


class AffineEmbedding(ComputedEmbedding):
    """A [V, d] table in which only roots have rows, and each slot has one operator that all its words share."""

    parent: Tensor  # [blocks, BLOCK] the row that each inflected row is computed from
    slot: Tensor  # [blocks] the index of each block's operator
    row: Tensor  # [V] the row of each token, among the roots followed by the blocks

    @classmethod
    def from_vocab(
        cls,
        tokens: Sequence[str],
        forest: Mapping[str, Any],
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
        words, links = find_links(tokens, forest)
        if shuffle_seed is not None:
            links = links | shuffle_roots(words, links, shuffle_seed, DERIVED if derivation else "")
        embedding = cls(len(tokens), len(words), links, dim, rank, mode, derivation)
        if verbose:
            print(f"tied {embedding.n_inflected:,} of {len(tokens):,} tokens to their roots", file=sys.stderr)
        return embedding

    def __init__(
        self, vocab_size: int, n_words: int, links: Links, dim: int, rank: int, mode: str, derivation: str = ""
    ) -> None:
        super().__init__()
        modes = mode, derivation or mode  # of inflection, and of derivation
        if not set(modes) <= set(MODES):
            raise ValueError(f"unknown mode in {modes}; choose from {', '.join(MODES)}")
        self.num_embeddings, self.embedding_dim, self.links = vocab_size, dim, links
        self.slots = sorted({slot for slot, _ in links.values()}, key=lambda slot: (slot.startswith(DERIVED), slot))
        mode_of = [modes[slot.startswith(DERIVED)] for slot in self.slots]  # a root has no slot, hence no operator
        owners = {name: [i for i, m in enumerate(mode_of) if name in MODES[m]] for name in "dU"}
        self.first = {name: min(found, default=0) for name, found in owners.items()}  # the slot of d[0], and of U[0]
        self.n_inflected = sum(word < vocab_size for word in links)

        # Lay the rows out by depth, so that a parent is always computed before its children.
        roots = [word for word in range(n_words) if word not in links]
        self.n_roots, groups = len(roots), defaultdict(list)
        for word in sorted(links):
            groups[depth_of(word, links), self.slots.index(links[word][0])].append(word)
        row = {word: i for i, word in enumerate(roots)}
        parent: list[int] = []
        slots: list[int] = []
        spans: dict[tuple[int, str], list[int]] = {}  # (depth, mode) -> its blocks: [start, end]
        for (depth, slot), group in sorted(groups.items()):
            row.update({word: len(roots) + len(parent) + i for i, word in enumerate(group)})
            parent += [row[links[word][1]] for word in group] + [0] * (-len(group) % BLOCK)
            span = spans.setdefault((depth, mode_of[slot]), [len(slots), 0])
            slots += [slot] * math.ceil(len(group) / BLOCK)
            span[1] = len(slots)
        self.levels = [(start, end, mode) for (_, mode), (start, end) in spans.items()]
        self.register_buffer("parent", torch.tensor(parent, dtype=torch.long).view(-1, BLOCK))
        self.register_buffer("slot", torch.tensor(slots, dtype=torch.long))
        self.register_buffer("row", torch.tensor([row[word] for word in range(vocab_size)]))

        # Drawn in this order, whatever the mode, so that after one seed the modes start alike in all that they share.
        vectors, V = torch.randn(vocab_size, dim), torch.randn(len(self.slots), dim, rank)[owners["U"]]
        self.E = nn.Parameter(STD * torch.cat([vectors, torch.randn(n_words - vocab_size, dim)])[roots])  # [roots, d]
        self.d = nn.Parameter(torch.zeros(len(owners["d"]), dim)) if owners["d"] else None
        self.U = nn.Parameter(torch.zeros_like(V)) if len(V) else None
        self.V = nn.Parameter(STD * V) if len(V) else None

    def table(self) -> Tensor:
        rows: Tensor = self.E
        for start, end, mode in self.levels:  # unlike indexing, index_select has a deterministic gradient on a CPU
            slot = self.slot[start:end]
            x = F.embedding(self.parent[start:end], rows)  # [blocks, BLOCK, d]
            if "U" in MODES[mode] and self.U is not None and self.V is not None:
                U, V = orthogonal(self.U, self.V) if mode == "rotate" else (self.U, self.V)
                own = slot - self.first["U"]
                x = x + x @ V.index_select(0, own) @ U.index_select(0, own).mT
            if "d" in MODES[mode] and self.d is not None:
                x = x + self.d.index_select(0, slot - self.first["d"])[:, None]
            rows = torch.cat([rows, x.flatten(0, 1)])
        return rows.index_select(0, self.row)


def spelling_of(tokens: Sequence[str]) -> list[dict[Hashable, float]]:
    """Each token's runs of 3 to 5 letters, and its first and last one or two, with their weights."""
    runs: list[list[str]] = []
    ends: list[list[tuple[str, str]]] = []
    for token in tokens:
        space = shape_of(token)[0]
        word = token.removeprefix(space).lower()
        marked, sizes = f"<{word}>", (1, 2)[: len(word)]
        runs.append(sorted({marked[i : i + n] for n in (3, 4, 5) for i in range(len(marked) - n + 1)}))
        ends.append([("first", token[: len(space) + n]) for n in sizes] + [("last", word[-n:]) for n in sizes])
    count = Counter(chain(*runs, *ends))
    runs = [[run for run in own if count[run] >= SHARED] for own in runs]
    return [
        {**{run: len(own) ** -0.5 for run in own}, **{end: 0.5 for end in edges if count[end] >= SHARED}}
        for own, edges in zip(runs, ends, strict=True)
    ]


class Bags(nn.Module):
    """A fixed sparse matrix: row `rows[i]` of the output gets `weights[i]` times row `columns[i]` of the input."""

    columns: Tensor
    starts: Tensor
    weights: Tensor

    def __init__(self, rows: Tensor, columns: Tensor, weights: Tensor) -> None:
        super().__init__()
        order, sizes = rows.argsort(stable=True), rows.bincount()
        self.register_buffer("columns", columns[order])
        self.register_buffer("starts", sizes.cumsum(0) - sizes)
        self.register_buffer("weights", weights[order])

    def forward(self, x: Tensor) -> Tensor:
        return F.embedding_bag(self.columns, x, self.starts, mode="sum", per_sample_weights=self.weights)


class BagSum(torch.autograd.Function):
    """The gradient of a sparse product is the transposed product. torch's own would sort the indices at each step."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bags: Bags, transposed: Bags) -> Tensor:
        ctx.transposed = transposed
        return bags(x.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return ctx.transposed(grad.contiguous()), None, None


class FactoredEmbedding(ComputedEmbedding):
    """A [V, d] table in which " Walked" is a sum x of vectors, plus U V^T x for its space, capital and inflection.

    The vectors are those of the root `walk`, the slot, the shape, the word's class and its spelling, and one of the
    token's own. A step moves them all, so they want a third of a free table's learning rate.
    """

    applies: Tensor  # [V, 3 * rank] 1 where a row of U and V belongs to an operator that the token has

    @classmethod
    def from_vocab(
        cls,
        tokens: Sequence[str],
        forest: Mapping[str, Any],
        dim: int,
        rank: int = 16,
        shuffle_seed: int | None = None,
        without: Collection[str] = (),
    ) -> "FactoredEmbedding":
        """Factor any tokenizer's tokens. `shuffle_seed` gives inflected words wrong roots; an empty forest, none."""
        if not set(without) <= set(PARTS):
            raise ValueError(f"unknown part in {without}; choose from {', '.join(PARTS)}")
        shapes = [shape_of(token) for token in tokens]
        bare = [token.removeprefix(space).lower() for token, (space, _) in zip(tokens, shapes, strict=True)]
        words, links = find_links(list(dict.fromkeys(bare)), forest)
        tied = links if shuffle_seed is None else shuffle_roots(words, links, shuffle_seed)
        index, classes = {word: i for i, word in enumerate(words)}, defaultdict(set)
        for slot, parent in forest["parent"].values():
            classes[parent].add(slot.partition(".")[0])  # `walk` inflects as a noun and as a verb
        parts = [{} for _ in tokens] if "spelling" in without else spelling_of(tokens)
        operators = []
        for i, (word, (space, case), own) in enumerate(zip(bare, shapes, parts, strict=True)):
            slot = links.get(index[word], ("",))[0]
            own["root", words[root_of(index[word], tied)]] = 1
            own["shape", space, case, word.isalpha(), word.isdigit()] = 1
            if slot:
                own["slot", slot] = 1
            if kinds := classes.get(words[root_of(index[word], links)]):
                own["class", slot, space, case, *sorted(kinds)] = 0.5
            if "own" not in without:
                own["own", i] = 0.5
            operators.append([bool(space), case == "capitalize", bool(slot)])
        return cls(parts, torch.tensor(operators), dim, 0 if "operators" in without else rank)

    def __init__(self, parts: Sequence[Mapping[Any, float]], operators: Tensor, dim: int, rank: int) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim, self.n_inflected = len(parts), dim, int(operators[:, -1].sum())
        members: dict[Any, dict[int, float]] = defaultdict(dict)  # part -> token -> weight
        for i, own in enumerate(parts):
            for part, weight in own.items():
                members[part][i] = weight
        sets = list(dict.fromkeys(map(tuple, members.values())))  # parts of the very same tokens share a row
        random.Random(0).shuffle(sets)  # or the common parts come first, and one thread sums most of the gradient
        rows = {own: i for i, own in enumerate(sets)}
        self.row = {part: rows[tuple(own)] for part, own in members.items()}
        entries: dict[tuple[int, int], float] = defaultdict(float)
        for part, own in members.items():
            for i, weight in own.items():
                entries[i, self.row[part]] += weight
        (token, row), weights = torch.tensor([*entries]).T, torch.tensor([*entries.values()])
        self.bags, self.transposed = Bags(token, row, weights), Bags(row, token, weights)
        self.register_buffer("applies", operators.repeat_interleave(rank, 1).float())
        roots = [i for part, i in self.row.items() if part[0] == "root"]  # all other vectors start at zero
        self.n_roots, V = len(roots), STD * torch.randn(dim, self.applies.shape[1]).T.contiguous()
        self.E = nn.Parameter(torch.zeros(len(rows), dim))  # [rows, d]
        self.E.data[roots] = STD * torch.randn(len(roots), dim)
        self.U, self.V = nn.Parameter(torch.zeros_like(V)), nn.Parameter(V)  # [3 * rank, d]: transposed, for speed

    def table(self) -> Tensor:
        x = BagSum.apply(self.E, self.bags, self.transposed).to(product_dtype(self.E))
        return torch.addmm(x, (x @ self.V.T).mul_(self.applies.to(x.dtype)), self.U).to(self.E.dtype)


class TiedHead(nn.Module):
    """The output layer of someone else's model, in place of an nn.Linear that shares the embedding's weight."""

    def __init__(self, embedding: ComputedEmbedding) -> None:
        super().__init__()
        self.embedding = embedding

    def forward(self, h: Tensor) -> Tensor:
        return F.linear(h, self.embedding.table())  # [..., V]


class HeadLoss(torch.autograd.Function):
    """The mean cross-entropy of `h @ table.T`, a chunk of rows at a time, so that the logits never exist whole.

    The gradient of a chunk's logits is softmax - one_hot. It is spent at once, while it is still in the cache.
    """

    @staticmethod
    def forward(ctx: Any, h: Tensor, table: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
        vocab_size, chunk = len(table), 256 if h.is_cpu else 4096
        weight = table.to(dtype)
        if vocab_size % 8:  # tensor cores want a multiple of 8
            weight = F.pad(weight, (0, 0, 0, -vocab_size % 8))
        loss, grad_h, grad_table = h.new_zeros((), dtype=torch.float32), [], table.new_zeros(weight.shape)
        for x, y in zip(h.to(dtype).split(chunk), targets.split(chunk), strict=True):
            logits = x @ weight.T  # [chunk, V]
            logits[:, vocab_size:] = -math.inf  # the padding gets no probability
            p = logits.softmax(-1, dtype=dtype)  # sums in fp32, and rounds once
            log_sum = logits.amax(-1).float() - p.amax(-1).float().log()  # from the largest p, which cannot underflow
            right = torch.arange(len(y), device=y.device), y  # on a CPU, scatter would copy all of p to fp32 and back
            loss = loss + (log_sum - logits[right]).sum()
            grad = p.index_put_(right, p[right] - 1)
            grad_h.append(grad @ weight)
            if dtype == table.dtype:
                grad_table.addmm_(grad.T, x)
            else:  # multiply in low precision, but sum in full
                grad_table += grad.T @ x
        ctx.save_for_backward(torch.cat(grad_h).to(h.dtype), grad_table[:vocab_size])
        return loss / len(h)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:  # type: ignore[override]
        grad_h, grad_table = ctx.saved_tensors
        scale = grad / len(grad_h)
        return scale * grad_h, scale * grad_table, None, None


@dataclass(frozen=True)
class GPTConfig:
    """The trunk. The vocabulary's size is the embedding's."""

    n_layer: int = 6
    n_head: int = 6
    n_embd: int = 384
    block_size: int = 512


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention over [B, heads, T, d / heads].

    torch's CPU kernel is slower in bf16 than in fp32. It also computes much of the future before it masks it, so there
    a band of queries gets no later keys.
    """
    if q.is_cpu and torch.is_autocast_enabled("cpu"):
        with torch.autocast("cpu", enabled=False):
            return attend(q.float(), k.float(), v.float())
    length = q.shape[2]
    if not q.is_cpu or length <= BAND:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)
    mask = q.new_full((length, length), -math.inf).triu(1)
    bands = zip(q.split(BAND, 2), mask.split(BAND), range(BAND, length + BAND, BAND), strict=True)
    parts = [F.scaled_dot_product_attention(x, k[:, :, :end], v[:, :, :end], m[:, :end]) for x, m, end in bands]
    return torch.cat(parts, 2)


class Block(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        d, self.n_head = config.n_embd, config.n_head
        self.attn_norm, self.qkv, self.attn_out = nn.LayerNorm(d), nn.Linear(d, 3 * d), nn.Linear(d, d)
        self.mlp_norm, self.mlp_in, self.mlp_out = nn.LayerNorm(d), nn.Linear(d, 4 * d), nn.Linear(4 * d, d)
        residual = STD / math.sqrt(2 * config.n_layer)  # the stream starts no louder in a deeper model
        for layer, std in (self.qkv, STD), (self.attn_out, residual), (self.mlp_in, STD), (self.mlp_out, residual):
            nn.init.normal_(layer.weight, std=std)
            nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attn_norm(x)).unflatten(-1, (3, self.n_head, -1))  # [B, T, 3, heads, d / heads]
        q, k, v = (part.transpose(1, 2) for part in heads.unbind(2))
        x = x + self.attn_out(attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x))))


class GPT(nn.Module):
    """A pre-LayerNorm GPT whose head is its embedding. The embedding is used as it comes, never initialised again."""

    def __init__(self, config: GPTConfig, embedding: ComputedEmbedding | nn.Embedding) -> None:
        super().__init__()
        if embedding.embedding_dim != config.n_embd or config.n_embd % config.n_head:
            raise ValueError(f"n_embd must be the embedding's width, {embedding.embedding_dim}, and divide by n_head")
        self.config, self.embedding = config, embedding
        self.position = nn.Parameter(STD * torch.randn(config.block_size, config.n_embd))
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.n_layer)))
        self.norm = nn.LayerNorm(config.n_embd)

    def table(self) -> Tensor:
        return self.embedding.table() if isinstance(self.embedding, ComputedEmbedding) else self.embedding.weight

    def hidden(self, ids: Tensor, table: Tensor) -> Tensor:
        return self.norm(self.blocks(F.embedding(ids, table) + self.position[: ids.shape[1]]))  # [B, T, d]

    def forward(self, ids: Tensor, targets: Tensor | None = None, table: Tensor | None = None) -> Tensor:
        """The logits [B, T, V], or with `targets` the mean loss in nats. Pass `table` to share it between calls."""
        table = self.table() if table is None else table
        h = self.hidden(ids, table)
        if targets is None:
            return h @ table.T
        return HeadLoss.apply(h.flatten(0, 1), table, targets.flatten(), product_dtype(h))

    def fold(self) -> "GPT":
        """A copy that gives the same logits from a plain nn.Embedding."""
        folded = copy.deepcopy(self)
        if isinstance(self.embedding, ComputedEmbedding):
            folded.embedding = self.embedding.fold()
        return folded
