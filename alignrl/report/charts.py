"""Curves as inline SVG. Only numbers go through matplotlib: all words are the page's, which escapes them."""

import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from alignrl.report.groups import Group
from alignrl.report.logs import MAX_POINTS, Floats
from alignrl.report.vocabulary import Vocabulary

COLOURS = ("#2f7de1", "#e8712c", "#1fa37a", "#b565d6", "#d9a406", "#e0506e", "#2bb3c9", "#8a7b66")
DASHES = ("-", "--", ":")
GREY = "#7d8590"
AXES = ("iteration", "steps", "episodes")
MAX_CHARTS = 30
MAX_MARKED_POINTS = 30
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "alignrl",
    "text.usetex": False,
    "text.parse_math": False,
    "savefig.bbox": None,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
}


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


@dataclass
class Curve:
    x: Floats
    y: Floats
    spread: Floats | None
    """The standard deviation over seeds."""


@dataclass
class Chart:
    y: str
    x: str
    svg: Markup


class Curves:
    """The groups' metrics, averaged over the same windows of iterations."""

    def __init__(self, groups: Sequence[Group], vocabulary: Vocabulary) -> None:
        self.groups = groups
        self.histories = [record.history for group in groups for record in group.records]
        names = {name: None for history in self.histories for name in history.columns}
        self.names = vocabulary.in_order(sorted(names, key=lambda name: name == "seconds"))

    def window(self, group: Group) -> int:
        return max(1, math.ceil(max(record.history.iterations for record in group.records) / MAX_POINTS))

    def of(self, group: Group, y: str, x: str) -> Curve:
        window = self.window(group)
        points = max(1, math.ceil(max(record.history.iterations for record in group.records) / window))
        xs, ys = (
            np.ma.masked_invalid([record.history.averaged(name, window, points) for record in group.records])
            for name in (x, y)
        )
        known = (xs.count(0) > 0) & (ys.count(0) > 0)
        xs, ys = xs[:, known], ys[:, known]
        spread = ys.std(0, ddof=1).filled(0) if len(group.records) > 1 and known.any() else None
        return Curve(np.asarray(xs.mean(0)), np.asarray(ys.mean(0)), spread)

    def constants(self) -> dict[str, float]:
        """The metrics that never moved, which need no chart. The reward gets one anyway."""
        found = {}
        for name in self.names:
            values = np.concatenate([history.columns.get(name, []) for history in self.histories])
            if name not in ("iteration", "reward") and math.isclose(np.nanmin(values), np.nanmax(values), rel_tol=1e-6):
                found[name] = float(np.nanmin(values))
        return found

    def charts(self) -> list[Chart]:
        constants = self.constants()
        moving = [name for name in self.names if name not in constants]
        pairs = [(name, "iteration") for name in moving if name not in AXES][:MAX_CHARTS]
        if "reward" in moving:
            against = ["kl", "steps"] if len(self.groups) > 1 else ["kl"]
            pairs[1:1] = [("reward", name) for name in against if name in moving]
        if not pairs:
            return []
        with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
            canvas = Canvas()
            return [Chart(y, x, canvas.draw([self.of(group, y, x) for group in self.groups], x)) for y, x in pairs]


class Canvas:
    """One set of axes that draws every chart, since making axes costs more than drawing them."""

    def __init__(self) -> None:
        self.figure = Figure(figsize=(4.8, 2.7), frameon=False)
        self.axes = axes = self.figure.add_axes((0.15, 0.11, 0.81, 0.85), frameon=False)
        axes.tick_params(length=0, labelsize=11, labelcolor=GREY)
        axes.grid(axis="y", color=GREY, alpha=0.25, linewidth=0.7)
        axes.margins(x=0.02, y=0.06)
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], min_n_ticks=3))
        # Fixed places spare matplotlib measuring the ticks to put labels that we do not have.
        axes.set_title("", y=1)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_label_coords(0, 0)
            axis.set_major_formatter(lambda value, _: _tick(value))

    def draw(self, curves: Sequence[Curve], x: str) -> Markup:
        axes = self.axes
        for artist in [*axes.lines, *axes.collections]:
            artist.remove()
        axes.ignore_existing_data_limits = True
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=x in AXES, min_n_ticks=1))
        for index, curve in enumerate(curves):
            scattered = x not in AXES
            axes.plot(
                curve.x,
                curve.y,
                color=colour(index),
                linestyle=DASHES[index // len(COLOURS) % len(DASHES)],
                linewidth=0 if scattered else 1.6,
                marker="o" if scattered or len(curve.x) <= MAX_MARKED_POINTS else "",
                markersize=3 if scattered else 2.5,
            )
            if curve.spread is not None:
                low, high = curve.y - curve.spread, curve.y + curve.spread
                if scattered:
                    axes.vlines(curve.x, low, high, color=colour(index), alpha=0.3, linewidth=1)
                else:
                    axes.fill_between(curve.x, low, high, color=colour(index), alpha=0.18, linewidth=0)
        text = io.StringIO()
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        FigureCanvasSVG(self.figure).print_svg(text, metadata=metadata)  # type: ignore[no-untyped-call]
        return _inline(text.getvalue())


def _tick(value: float) -> str:
    if 1e4 <= abs(value) < 1e9:
        return f"{value / 1e3:g}k" if abs(value) < 1e6 else f"{value / 1e6:g}M"
    return f"{value:g}"


def _inline(document: str) -> Markup:
    """An SVG file as an element: no prolog, no rule for `*`, and no ids but those that it refers to."""
    box, body = re.findall(r'<svg[^>]*viewBox="([^"]*)"[^>]*>(.*)</svg>', document, re.DOTALL)[0]
    body = re.sub(r"<style.*?</style>|(?<=<g) id=\"[^\"]*\"|font-family:[^;\"]*;?", "", body, flags=re.DOTALL)
    return Markup(f'<svg viewBox="{box}" role="img">{" ".join(body.split())}</svg>')
