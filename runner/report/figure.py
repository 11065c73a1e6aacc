"""Draws a figure for a paper, as PDF, SVG or PNG, at the width at which it will be printed."""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from runner.report.charts import COLOURS, colour_of, draw_curve
from runner.report.curves import CurveStyle
from runner.report.rows import Row
from runner.report.text import one_line

PANEL_INCHES = 2.2
"""The minimum width of a panel. A figure puts as many panels side by side as fit its width."""
_DASHES: tuple[Any, ...] = ("-", (0, (5, 1.5)), (0, (1, 1)), (0, (5, 1.5, 1, 1.5)))
"""The line styles, which keep the curves distinct when the figure is printed in black and white."""
_STYLE = {
    "font.size": 8,
    "font.family": "serif",
    "font.serif": ["STIXGeneral", "DejaVu Serif"],
    # Conferences refuse the Type 3 fonts that matplotlib embeds by default.
    "pdf.fonttype": 42,
    "svg.hashsalt": "baton",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e8ec",
    "grid.linewidth": 0.5,
}
_NO_DATE: dict[str, dict[str, None]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}


def render_figure(
    rows: Sequence[Row], labels: Sequence[str], titles: Mapping[str, str], style: CurveStyle, inches: float, kind: str
) -> bytes:
    """Returns a figure with a panel for each metric. `titles` maps each metric to the title of its y axis."""
    columns = min(len(titles), max(int(inches / PANEL_INCHES), 1))
    # A line of the 8-point legend holds about 17 characters per inch.
    lines, characters = math.ceil(len(titles) / columns), int(inches * 17)
    names = [textwrap.fill(one_line(label), characters) for label in labels[: len(COLOURS)]]
    names += ["the others"] * (len(labels) > len(COLOURS))
    legend_columns = min(len(names), max(characters // (max(map(len, names)) + 6), 1))
    legend_lines = math.ceil(sum(name.count("\n") + 1 for name in names) / legend_columns)
    dashes = [_DASHES[rank % len(_DASHES)] for rank in range(len(rows))]
    with matplotlib.style.context(["default", _STYLE]):
        height = lines * min(max(0.6 * inches / columns, 1.6), 2.6) + 0.16 * legend_lines + 0.1
        figure = Figure(figsize=(inches, height), layout="constrained")
        for index, (metric, title) in enumerate(titles.items(), 1):
            axes = figure.add_subplot(lines, columns, index)
            for rank in reversed(range(len(rows))):
                draw_curve(axes, rows[rank], style.points(rows[rank], metric), rank, dashes=dashes[rank], width=1.1)
            axes.set_xlabel(style.x_title)
            axes.set_ylabel(textwrap.fill(one_line(title), 28))
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=style.x_axis == "steps", steps=[1, 2, 5, 10]))
            if style.x_axis == "tokens":
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        handles = [Line2D([], [], color=colour_of(rank), linestyle=dashes[rank]) for rank in range(len(names))]
        legend = figure.legend(
            handles, ["."] * len(names), loc="outside lower center", ncols=legend_columns, frameon=False
        )
        # The real labels are set afterwards, because `legend` would leave out a label that starts with an underscore.
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set_text(name)
        content = io.BytesIO()
        figure.savefig(content, format=kind, dpi=300, metadata=_NO_DATE[kind])
    return content.getvalue()
