"""The `chart` decorator, which turns a function that draws on matplotlib axes into inline SVG."""

import io
import re
import threading
import warnings
import zlib
from collections.abc import Callable
from functools import wraps
from typing import Any

from markupsafe import Markup
from matplotlib import style
from matplotlib.figure import Figure

# Each colour becomes the variable of that name in style.css, so that charts follow the light or dark theme.
COLOURS = {
    "model": "#1f66b0",
    "baseline": "#7d8896",
    "faint": "#bccadb",
    "accent": "#c4610d",
    "soft": "#5b6775",
    "rule": "#dde2e8",
}
MODEL, BASELINE, FAINT, ACCENT, _SOFT, _RULE = COLOURS.values()

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "pvdask",
    "text.parse_math": False,
    "font.size": 12,
    "font.family": "DejaVu Sans",
    "figure.figsize": (6.4, 4.0),
    "figure.subplot.left": 0.15,
    "figure.subplot.right": 0.97,
    "figure.subplot.bottom": 0.2,
    "figure.subplot.top": 0.9,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.edgecolor": BASELINE,
    "grid.color": _RULE,
    "ytick.left": False,
    "lines.markeredgewidth": 0,
    "legend.frameon": False,
    "legend.columnspacing": 1,
    **dict.fromkeys(["axes.spines.left", "axes.spines.right", "axes.spines.top"], False),
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], _SOFT),
}
# Matplotlib's settings are global, so two threads must not draw at once.
_DRAWING = threading.Lock()


def chart(draw: Callable[..., None]) -> Callable[..., Markup]:
    """Make `draw(axes, *data)` a function of the data that returns SVG, or "" if it drew nothing.

    Two or more labelled series get a legend.
    """

    @wraps(draw)
    def render(*data: Any) -> Markup:
        with _DRAWING, style.context(["default", _STYLE]), warnings.catch_warnings():
            # The browser draws the text, in fonts that have more glyphs than matplotlib's.
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
            figure, buffer = Figure(), io.StringIO()
            axes = figure.add_subplot()
            draw(axes, *data)
            if not axes.has_data():
                return Markup()
            if len(axes.get_legend_handles_labels()[1]) > 1:
                axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, borderaxespad=0)
            figure.savefig(buffer, format="svg", transparent=True, metadata={"Date": None})
        return _inline(buffer.getvalue())

    return render


def _inline(document: str) -> Markup:
    """Fit an SVG document to share a page. Matplotlib escapes all text, so only tags are rewritten."""
    box = re.findall('viewBox="[^"]*"', document)[0]
    # The first definitions are a style sheet, which would apply to the whole page.
    body = document.partition("</defs>")[2]
    prefix = f"{zlib.crc32(body.encode()):x}"

    def rewritten(match: re.Match[str]) -> str:
        tag = re.sub(r'^<g id="[^"]*"', "<g", " ".join(match[0].split()))
        # A chart that borrowed a definition from one in a closed section would lose it.
        tag = re.sub(r'( id="|href="#|url\(#)', rf"\g<1>c{prefix}", tag)
        tag = re.sub(r"(\.\d\d)\d+", r"\1", tag)
        for name, colour in COLOURS.items():
            tag = tag.replace(colour, f"var(--{name})")
        return tag

    def grouped(match: re.Match[str]) -> str:
        return f"<g{match[1]}>{match[0].replace(match[1], '')}</g>"

    body = re.sub(r"\n *(?=<)", "", re.sub("<[^>]*>", rewritten, body))
    # Every dot of a series repeats its style, which would double the page's size.
    body = re.sub(r'<use [^>]*( style="[^"]*")/>(?:<use [^>]*\1/>)+', grouped, body)
    return Markup(f'<svg class="plot" {box}>{body}')
