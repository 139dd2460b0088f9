"""The plot of the report. matplotlib is imported only when there is something to draw."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lexicon.files import atomic

if TYPE_CHECKING:
    from ladder import Gain
    from matplotlib.axes import Axes


def has_same_pixels(path: Path, png: bytes) -> bool:
    """Comparing bytes would not do, since releases of Pillow compress the same picture differently."""
    from matplotlib.image import imread

    try:
        return np.array_equal(imread(path), imread(io.BytesIO(png)))
    except (OSError, SyntaxError):  # the file is missing, cut short or not a PNG
        return False


def save(axes: "Axes", path: Path) -> None:
    figure = axes.get_figure(root=True)
    assert figure
    if axes.get_legend_handles_labels()[1]:
        figure.legend(loc="outside upper center", frameon=False)
    drawn = io.BytesIO()
    figure.savefig(drawn, format="png", dpi=110)
    if not has_same_pixels(path, drawn.getvalue()):
        with atomic(path) as file:
            file.write(drawn.getvalue())


def ladder(settings: "dict[str, list[Gain]]", path: Path) -> None:
    """A row for each language, by family, and a panel for each step. Each setting has a colour."""
    from matplotlib.figure import Figure

    gains = [gain for of_setting in settings.values() for gain in of_setting]
    steps = list(dict.fromkeys(gain.step for gain in gains))
    families: dict[str, list[str]] = {}
    for of_family, name in dict.fromkeys((gain.language.family, gain.language.name) for gain in gains):
        families.setdefault(of_family, []).append(name)
    names = [name for family in families.values() for name in family]
    figure = Figure((10, 1.6 + 0.21 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(steps), sharex=True, sharey=True, squeeze=False)[0]
    for axes, step in zip(panels, steps, strict=True):
        for family in list(families.values())[::2]:
            axes.axhspan(names.index(family[0]) - 0.5, names.index(family[-1]) + 0.5, color="0.93", linewidth=0)
        for i, (label, of_setting) in enumerate(settings.items()):
            shown = [gain for gain in of_setting if gain.step == step]
            rows = [names.index(gain.language.name) + 0.3 * (i - (len(settings) - 1) / 2) for gain in shown]
            shares, margins = [100 * gain.share for gain in shown], [100 * gain.margin for gain in shown]
            if np.isnan(margins).any():
                margins = [100 * gain.over_text for gain in shown]
                label += " (one seed, so its intervals cover only the text)"
            label = label if step == steps[0] else ""
            axes.errorbar(shares, rows, xerr=margins, fmt="o", markersize=3.5, color=f"C{i}", label=label)
        axes.axvline(0, color="black", linewidth=1)
        axes.set_title("{}\nover {}".format(*step), fontsize=10)
        axes.tick_params(left=False)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    right = panels[-1].secondary_yaxis("right")
    right.set_yticks([names.index(family[0]) + (len(family) - 1) / 2 for family in families.values()], list(families))
    right.tick_params(right=False, labelcolor="0.4")
    figure.supxlabel("% of the baseline's bits saved, with 95% intervals over the text and the seeds", fontsize=10)
    save(panels[0], path)
