"""compare.py's answer for each arm: its difference from the baseline, in figures and in words."""

from statistics import fmean
from typing import Any

from lexicon.comparison import stats
from lexicon.comparison.pairing import Result


def verdict(gap: stats.Estimate, over_text: stats.Estimate) -> str:
    """An arm is better or worse only if that holds both over the seeds and over the text."""
    low, high = gap.bounds
    if gap.n == 1:
        return "no verdict from one seed"
    if gap.mean == gap.sd == 0:
        return "identical"
    text_low, text_high = over_text.bounds
    if max(high, text_high) < 0:
        return "better"
    if min(low, text_low) > 0:
        return "worse"
    if text_low <= 0 <= text_high:
        both = "both intervals take" if low <= 0 <= high else "the interval over the text takes"
        return f"unclear: {both} in zero; it needs a larger test split"
    needed = stats.seeds_to_settle(gap)
    seeds = (
        f"about {needed} seeds would settle it" if needed else f"over {stats.MOST_SEEDS:,} seeds would not settle it"
    )
    return f"unclear: the interval over seeds takes in zero; {seeds}"


def interval(found: stats.Estimate) -> list[float] | None:
    return list(found.bounds) if found.n > 1 else None


def summarise(runs: list[Result], baseline: list[Result]) -> dict[str, Any]:
    """An arm's row. Its runs and the baseline's are in order of seed."""
    both = list(zip(runs, baseline, strict=True))
    gap = stats.estimate(a["bits_per_char"] - b["bits_per_char"] for a, b in both)

    def gap_in(part: str, key: Any) -> float:
        return fmean(a["test_parts"][part][key] - b["test_parts"][part][key] for a, b in both)

    chars = runs[0]["test_parts"]["block_chars"]
    over_text = stats.over_text([gap_in("block_bits", block) for block in range(len(chars))], chars)
    return {
        "bits_per_char": [run["bits_per_char"] for run in runs],
        "valid": fmean(run["valid"]["bits_per_char"] for run in runs),
        "difference": gap.mean,
        "interval": interval(gap),
        "verdict": "baseline" if runs is baseline else verdict(gap, over_text),
        "text_interval": interval(over_text),
        "by_word_seen": {kind: gap_in("seen", kind) / sum(chars) for kind in runs[0]["test_parts"]["seen"]},
        "vocab_size": runs[0]["vocab_size"],
        "train_tokens": runs[0]["train_tokens"],
        "passes": fmean(run["passes"] for run in runs),
        "parameters": sum(runs[0]["parameters"].values()),
        "flops": fmean(run["flops"] for run in runs),
        "seconds": fmean(run["seconds"] for run in runs),
    }


def worth_of(score: float, curve: dict[float, float]) -> dict[str, Any]:
    """How much compute the baseline needs for a score. Nothing is read off beyond its measured points."""
    multiple = stats.compute_to_reach(score, curve)
    words = f"{multiple:.2f}x" if multiple else "under 1x" if score > curve[1] else f"over {max(curve)}x"
    return {"worth": multiple, "worth_in_words": "1.00x" if score == curve[1] else words}
