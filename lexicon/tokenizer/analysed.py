"""What `portable-morph` takes from a dictionary: where to cut words, and what its tokens should share in the table.

Both serve only in training. The tokenizer that comes of it is an ordinary one, and the table folds as usual.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping

from lexicon.forest.format import Forest, entry
from lexicon.morph import change_of
from lexicon.tokenizer.tokens import Tokenizer

SHORTEST_STEM, LONGEST_ENDING = 2, 8
TYPICAL, FEWEST_FORMS = 0.08, 3  # a slot's endings are those that this share of its forms have, and at least so many
USUAL = 0.5  # the share that an ending needs to take in letters which the lemma has too
COMMON = 200  # a word that occurs this often is left whole
SHORT_PIECE = 4  # characters. A first piece with fewer may be a prefix, so the word's longest stands for its lemma
LEMMA_SHARE, FEATURE_SHARE = 0.2, 0.1  # of a token's words must have a lemma or a feature, for the token to get it
FEATURE_WEIGHT = 0.7


def endings_of(form: str) -> list[str]:
    """From the longest."""
    return [form[start:] for start in range(max(len(form) - LONGEST_ENDING, SHORTEST_STEM), len(form))]


def cuts_from(forest: Forest, counts: Mapping[str, int]) -> dict[str, list[str]]:
    """Each form's stem, and the longest ending that is typical of its slot. So a slot's forms are all cut alike."""
    parent = forest["parent"]
    sizes = Counter(slot for slot, _ in parent.values())
    uses = Counter((slot, ending) for form, (slot, _) in parent.items() for ending in endings_of(form))
    cuts = {}
    for word, count in counts.items():
        form = entry(word, forest.get("cases", {}))
        if form not in parent or count >= COMMON:
            continue
        slot, lemma = parent[form]
        added = change_of(lemma, form).end_add
        for ending in endings_of(form):
            share = TYPICAL if len(ending) <= len(added) else USUAL
            if uses[slot, ending] >= max(FEWEST_FORMS, share * sizes[slot]) and word.endswith(ending):
                cuts[word] = [word.removesuffix(ending), ending]
                break
    return cuts


def features_of(slot: str) -> set[str]:
    """`noun.inessive.plural` is itself, and each of its three parts. A slot that is made from spelling has no parts."""
    return {slot} if slot.startswith("spelling.") else {slot, *slot.split(".")}


def parts_from(forest: Forest, tokenizer: Tokenizer) -> list[dict[Hashable, float]]:
    """For each token, the lemmas of the words whose stem it is, and the features of those that it ends.

    Each weighs the share of the token's words that have it. So `ssa` and `ssä` both get most of the inessive.
    """
    tokens, n_words = tokenizer.tokens, Counter[int]()
    lemmas: dict[int, Counter[str]] = defaultdict(Counter)
    features: dict[int, Counter[str]] = defaultdict(Counter)
    roots = forest.get("roots") or [lemma for _, lemma in forest["parent"].values()]
    readings = {root: ["root", root] for root in roots} | forest["parent"]
    for word, (slot, lemma) in sorted(readings.items()):
        ids = tokenizer.encode(f" {word}")
        n_words.update(ids)
        stem = ids[0] if len(tokens[ids[0]]) >= SHORT_PIECE else max(ids, key=lambda i: len(tokens[i]))
        lemmas[stem][lemma] += 1
        features[ids[-1]].update(sorted(features_of(slot)))

    def shares(counts: Counter[str], token: int, least: float) -> dict[str, float]:
        return {name: n / n_words[token] for name, n in counts.items() if n >= least * n_words[token]}

    of_tokens = [shares(lemmas[i], i, LEMMA_SHARE) for i in range(len(tokens))]
    holders = Counter(lemma for own in of_tokens for lemma in own)
    parts: list[dict[Hashable, float]] = []
    for i, own in enumerate(of_tokens):
        parts.append({("lemma", lemma): share for lemma, share in own.items() if holders[lemma] > 1})
        for feature, share in shares(features[i], i, FEATURE_SHARE).items():
            parts[i]["feature", feature] = FEATURE_WEIGHT * share
    return parts
