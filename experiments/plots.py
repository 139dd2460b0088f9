"""The plots of the report. matplotlib is imported only when there is something to draw."""

from pathlib import Path
from typing import TYPE_CHECKING

from lexicon.page import Bar, draw_differences
from lexicon.stats import Estimate

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def blank(height: float) -> "Axes":
    from matplotlib.figure import Figure

    return Figure((8, height), layout="constrained").subplots()


def save(axes: "Axes", path: Path) -> None:
    figure = axes.get_figure(root=True)
    assert figure
    if axes.get_legend_handles_labels()[1]:
        figure.legend(loc="outside upper center", frameon=False)
    figure.savefig(path, dpi=110)


def differences(found: dict[tuple[str, tuple[str, str]], Estimate], path: Path) -> None:
    """A row for each difference between two arms, in the colour of its setting."""
    colours = {name: f"C{i}" for i, name in enumerate(sorted({name for name, _ in found}))}
    axes = blank(1.4 + 0.22 * len(found))
    for name, colour in colours.items():
        axes.plot([], [], "o", color=colour, label=name)
    bars = [Bar(" - ".join(pair), gap.mean, gap.margin, colours[name]) for (name, pair), gap in found.items()]
    draw_differences(axes, bars)
    axes.set(xlabel="bits/char, with 95% intervals; left of 0 favours the first arm")
    save(axes, path)


def by_size(curves: dict[str, dict[int, Estimate]], path: Path) -> None:
    """A line for each difference, over the training paragraphs."""
    axes = blank(5)
    axes.axhline(0, color="grey", linewidth=1)
    for name, points in curves.items():
        means, margins = [gap.mean for gap in points.values()], [gap.margin for gap in points.values()]
        axes.errorbar(list(points), means, margins, marker="o", capsize=3, label=name)
    axes.set(xscale="log", xlabel="training paragraphs", ylabel="bits/char, with 95% intervals")
    sizes = sorted({size for points in curves.values() for size in points})
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.set_xticks([], minor=True)
    save(axes, path)


def answer(gaps: dict[str, dict[str, Estimate]], path: Path) -> None:
    """The README's plot: for each language, a bar for each method with what it saves over the baseline."""
    methods = list(dict.fromkeys(method for own in gaps.values() for method in own))
    axes = blank(1.6 + 0.3 * sum(len(own) + 0.6 for own in gaps.values()))
    place, middles, named = 0.0, [], set()
    for own in gaps.values():
        middles.append(place + (len(own) - 1) / 2)
        for method, gap in own.items():
            label = "" if method in named else method
            axes.barh(place, -gap.mean, 0.9, xerr=gap.margin, color=f"C{methods.index(method)}", capsize=3, label=label)
            named.add(method)
            place += 1
        place += 0.6
    axes.axvline(0, color="black", linewidth=1)
    axes.set_yticks(middles, list(gaps))
    axes.invert_yaxis()
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    axes.set(xlabel="bits per character saved over a tuned BPE, with 95% intervals over seeds")
    save(axes, path)
