"""Curves as inline SVG. Only numbers go through matplotlib: all words are the page's, which escapes them."""

import io
import re
from collections.abc import Sequence

import matplotlib
from markupsafe import Markup
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from alignrl.report.curves import AXES, Chart, Curve

COLOURS = ("#2f7de1", "#e8712c", "#1fa37a", "#b565d6", "#d9a406", "#e0506e", "#2bb3c9", "#8a7b66")
DASHES = ("-", "--", ":")
GREY = "#7d8590"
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


def dashes(index: int) -> str:
    """What tells apart the groups that share a colour."""
    return DASHES[index // len(COLOURS) % len(DASHES)]


def drawn(charts: Sequence[Chart]) -> list[tuple[Chart, Markup]]:
    if not charts:
        return []
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        canvas = Canvas()
        return [(chart, canvas.draw(chart)) for chart in charts]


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

    def draw(self, chart: Chart) -> Markup:
        axes = self.axes
        for artist in [*axes.lines, *axes.collections]:
            artist.remove()
        axes.ignore_existing_data_limits = True
        axes.set_autoscaley_on(True)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=chart.x in AXES, min_n_ticks=1))
        for index, curve in enumerate(chart.training):
            self._training(curve, index, scattered=chart.x not in AXES, faint=chart.is_validated)
        for index, curve in enumerate(chart.validation):
            # Beside a single run's training curve, a second colour reads more easily than markers alone.
            self._validation(curve, 1 if len(chart.validation) == 1 else index)
        if chart.best is not None:
            axes.axvline(chart.best, color=GREY, linestyle=":", linewidth=1.2)
        if chart.limits:
            axes.set_ylim(chart.limits)
        text = io.StringIO()
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        FigureCanvasSVG(self.figure).print_svg(text, metadata=metadata)  # type: ignore[no-untyped-call]
        return _inline(text.getvalue())

    def _training(self, curve: Curve, index: int, *, scattered: bool, faint: bool) -> None:
        self.axes.plot(
            curve.x,
            curve.y,
            color=colour(index),
            alpha=0.6 if faint else 1,
            linestyle=dashes(index),
            linewidth=0 if scattered else 1.1 if faint else 1.6,
            marker="o" if scattered or (len(curve.x) <= MAX_MARKED_POINTS and not faint) else "",
            markersize=3 if scattered else 2.5,
        )
        if curve.radius is not None and not scattered:
            low, high = curve.y - curve.radius, curve.y + curve.radius
            self.axes.fill_between(curve.x, low, high, color=colour(index), alpha=0.1 if faint else 0.2, linewidth=0)

    def _validation(self, curve: Curve, index: int) -> None:
        size = 5 if len(curve.x) <= MAX_MARKED_POINTS else 2.5
        self.axes.plot(curve.x, curve.y, color=colour(index), linestyle=dashes(index), marker="D", markersize=size)
        if curve.radius is not None:
            self.axes.vlines(curve.x, curve.y - curve.radius, curve.y + curve.radius, color=colour(index), linewidth=1)


def _tick(value: float) -> str:
    if 1e4 <= abs(value) < 1e9:
        return f"{value / 1e3:g}k" if abs(value) < 1e6 else f"{value / 1e6:g}M"
    return f"{value:g}"


def _inline(document: str) -> Markup:
    """An SVG file as an element: no prolog, no rule for `*`, and no ids but those that it refers to."""
    box, body = re.findall(r'<svg[^>]*viewBox="([^"]*)"[^>]*>(.*)</svg>', document, re.DOTALL)[0]
    body = re.sub(r"<style.*?</style>|(?<=<g) id=\"[^\"]*\"|font-family:[^;\"]*;?", "", body, flags=re.DOTALL)
    return Markup(f'<svg viewBox="{box}" role="img">{" ".join(body.split())}</svg>')
