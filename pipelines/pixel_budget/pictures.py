"""The experiment's two pictures, as PNG."""

import io
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from pipelines.pixel_budget.experiment import BUDGETED, FULL, Digits

NAMES = {
    "baseline": "Baseline",
    "aer": "AER",
    "adaptive": "adaptive (the default)",
    "ridge": "ridge, whole images",
    "lasso": "lasso, whole images",
    "ridge on all rows": "ridge, all pixels of all images",
}
_COLOURS = {
    "baseline": "#999999",
    "aer": "#e69f00",
    "adaptive": "#0072b2",
    "ridge": "#009e73",
    "lasso": "#cc79a7",
}
_EXAMPLES = 8
_UNREAD = "#7fb2d6"


def draw_curves(curves: dict[str, list[dict[str, Any]]], title: str) -> bytes:
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    panels = {
        "linear_squared_error": "test squared error of the linear function",
        "error": "test images misclassified",
    }
    for axes, (measure, label) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for method in (*BUDGETED, *FULL):
            pixels, means = (
                np.array([point[key] for point in curves[method]]) for key in ("pixels_read", measure)
            )
            spread = np.array([point["deviations"][measure] for point in curves[method]])
            style = "o-" if method in BUDGETED else "s--"
            axes.plot(pixels, means, style, color=_COLOURS[method], markersize=4, label=NAMES[method])
            axes.fill_between(
                pixels, means - spread, means + spread, color=_COLOURS[method], alpha=0.12, linewidth=0
            )
        best = curves["ridge on all rows"][0][measure]
        axes.axhline(best, color="black", linestyle=":", label=NAMES["ridge on all rows"])
        axes.set(xlabel="pixels read in training", ylabel=label, ylim=(0, min(axes.get_ylim()[1], 1.5)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.locator_params(axis="x", nbins=6)
        axes.spines[["top", "right"]].set_visible(False)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(title)
    return _png(figure)


def draw_digits(training: Digits, seen: np.ndarray, weights: np.ndarray, shape: tuple[int, ...]) -> bytes:
    """Some images, the pixels that were read of them, where reads went in all, and the weights learnt."""
    figure = Figure(figsize=(12, 2.9), layout="constrained")
    grid = figure.add_gridspec(2, _EXAMPLES + 4)
    ink = colormaps["gray_r"].with_extremes(bad=_UNREAD)
    for place, (pixels, read) in enumerate(zip(training.values[:_EXAMPLES], seen, strict=False)):
        for row, (label, image) in enumerate(
            [("image", pixels), ("as read", np.where(read, pixels, np.nan))]
        ):
            axes = figure.add_subplot(
                grid[row, place], xticks=[], yticks=[], ylabel=label if place == 0 else ""
            )
            axes.imshow(image.reshape(shape), cmap=ink, vmin=0, vmax=1)
    reads = figure.add_subplot(grid[:, -4:-2], xticks=[], yticks=[], title="reads of each pixel")
    reads.imshow(seen.sum(axis=0).reshape(shape), cmap="gray_r", vmin=0)
    learnt, reach = (
        figure.add_subplot(grid[:, -2:], xticks=[], yticks=[], title="weights"),
        np.abs(weights).max(),
    )
    learnt.imshow(weights.reshape(shape), cmap="RdBu_r", vmin=-reach, vmax=reach)
    figure.suptitle("Digits as the adaptive learner sees them (blue pixels were never read)")
    return _png(figure)


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()
