"""Show compare.py's answer: as a table, as a CSV file and as plots."""

import csv
import io
import json
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import filelock

from lexicon import cli
from lexicon.files import atomic, write_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def span(bounds: list[float] | None) -> str:
    return "{:+.4f} to {:+.4f}".format(*bounds) if bounds else ""


def cells_of(name: str, row: dict[str, Any]) -> dict[str, str]:
    compared = row["verdict"] != "baseline"
    cells = {"arm": name, "bits/char": f"{fmean(row['bits_per_char']):.4f}"}
    cells["difference"] = f"{row['difference']:+.4f}" if compared else ""
    cells["95% over seeds"] = span(row["interval"]) if compared else ""
    cells["95% over the text"] = span(row["text_interval"]) if compared else ""
    cells |= {"tokens": row["tokenizer"], "vocab": f"{row['vocab_size']:,}", "passes": f"{row['passes']:.1f}"}
    cells |= {"parameters": f"{row['parameters']:,}", "TFLOPs": f"{row['flops'] / 1e12:.4g}"}
    cells |= {"seconds": f"{row['seconds']:.0f}", "validation": f"{row['valid']:.4f}"}
    if "worth" in row:
        cells["worth"] = row["worth_in_words"]
    if "accuracy" in row:
        cells["grammar"] = f"{fmean(row['accuracy']):.4f}"
        cells["grammar, 95% of difference"] = span(row["accuracy_interval"]) if compared else ""
    return cells | {"verdict": row["verdict"] + ("" if row["tuned"] else " (untuned)")}


def print_table(rows: dict[str, dict[str, Any]]) -> None:
    table = [cells_of(name, row) for name, row in rows.items()]
    widths = {key: max(len(key), *(len(cells[key]) for cells in table)) for key in table[0]}
    for cells in [{key: key for key in widths}, *table]:
        print("  ".join(cells[key].ljust(width) for key, width in widths.items()).rstrip())
    for name, row in list(rows.items())[1:]:
        seen = ", ".join(f"{kind} {gap:+.4f}" for kind, gap in row["by_word_seen"].items())
        print(f"\n{name}: the difference in words seen in training {seen}")


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.startswith(tuple("=+-@\t\r")) else cell


def as_csv(rows: dict[str, dict[str, Any]]) -> str:
    records = []
    for name, row in rows.items():
        record = {"arm": as_text(name), "bits_per_char": fmean(row["bits_per_char"])}
        record |= {"seeds": len(row["bits_per_char"]), "difference": row["difference"]}
        record["low"], record["high"] = row["interval"] or ("", "")
        record["text_low"], record["text_high"] = row["text_interval"] or ("", "")
        record |= {
            key: row[key] for key in ("verdict", "tuned", "parameters", "flops", "seconds", "worth") if key in row
        }
        record |= {f"seen {kind}": gap for kind, gap in row["by_word_seen"].items()}
        record |= {"accuracy": fmean(row["accuracy"])} if "accuracy" in row else {}
        records.append(record | {key: row[key] for key in ("tokenizer", "vocab_size", "train_tokens", "passes")})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


FAR = 0.25  # bits/char: a larger difference would flatten the others, so it is written and not drawn


def draw(rows: dict[str, dict[str, Any]], gaps: "Axes", curves: "Axes") -> None:
    labels = [name.replace("$", r"\$") for name in rows]
    gaps.axvline(0, color="grey", linewidth=1)
    for i, row in enumerate(rows.values()):
        mean, colour = row["difference"], f"C{i}"
        margin = row["interval"][1] - mean if row["interval"] else 0
        if abs(mean) > FAR:
            words, place = f" {mean:+.4f} ± {margin:.4f}, off the scale", gaps.get_yaxis_transform()
            gaps.text(0.99, i, words, color=colour, ha="right", va="center", transform=place)  # x is a share
        else:
            gaps.errorbar(mean, i, xerr=margin or None, fmt="o", capsize=3, color=colour)
        shown = row["curve"][len(row["curve"]) // 10 :]  # the first scores would flatten the others
        curves.plot([flops / 1e12 for flops, _ in shown], [score for _, score in shown], color=colour)
    for axes in gaps, curves:
        axes.locator_params("x", nbins=5)
    gaps.set_yticks(range(len(rows)), labels)
    gaps.set(xlabel=f"test bits/char less {labels[0]}'s\n(95% intervals; left is better)", ylim=(len(rows) - 0.3, -0.7))
    curves.set(xlabel="TFLOPs", ylabel="validation bits/char")
    curves.legend(curves.lines, labels, frameon=False)


def plot(rows: dict[str, dict[str, Any]], folder: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 3.8), layout="constrained")
    draw(rows, *figure.subplots(1, 2))
    for suffix in "png", "pdf":
        with atomic(folder / f"compare.{suffix}") as file:
            figure.savefig(file, format=suffix, dpi=150)


QUESTION = "corpus_sha256", "tflops", "flags"  # with its arms, what a comparison asks
FILES = "compare.json", "compare.csv", "compare.png", "compare.pdf", "compare.html"


def write(answer: dict[str, Any], html: str, folder: Path) -> None:
    """All the files, by one call at a time. The answer to another question is moved away, and not written over."""
    with filelock.FileLock(folder / ".compare.lock"):
        if (folder / FILES[0]).exists() and not asks_the_same(folder / FILES[0], answer):
            kept = next(place for n in count(1) if not (place := folder / f"earlier-{n}").exists())
            kept.mkdir()
            for name in FILES:
                if (folder / name).exists():
                    (folder / name).rename(kept / name)
            cli.hint(f"{folder} had the answer for other data, arms or flags; that is now in {kept}")
        write_text(folder / "compare.json", json.dumps(answer, indent=1) + "\n")
        write_text(folder / "compare.csv", as_csv(answer["arms"]))
        write_text(folder / "compare.html", html)
        plot(answer["arms"], folder)


def asks_the_same(path: Path, answer: dict[str, Any]) -> bool:
    try:
        stored = json.loads(path.read_bytes())
        return all(stored[key] == answer[key] for key in QUESTION) and list(stored["arms"]) == list(answer["arms"])
    except (ValueError, KeyError, TypeError):
        return False
