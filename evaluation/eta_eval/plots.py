"""The reports' plots, each as an SVG document."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from sklearn.metrics import roc_curve

from eta_eval.stats import Estimate, Rate

BLUE, ORANGE, GREY = "#2166ac", "#d6604d", "#555555"
matplotlib.rcParams.update(
    {"axes.spines.top": False, "axes.spines.right": False, "text.parse_math": False}
)


def intervals(title: str, estimates: Mapping[str, Estimate | None]) -> bytes | None:
    known = {name: estimate for name, estimate in estimates.items() if estimate}
    if not known:
        return None
    values = np.array([(e.value, e.low, e.high) for e in known.values()])
    with _drawing(svg := io.BytesIO(), title, height=1 + 0.28 * len(known)) as axes:
        spread = abs(values[:, 1:].T - values[:, 0])
        axes.barh(list(known), values[:, 0], 0.6, xerr=spread, color=BLUE, alpha=0.7, capsize=3)
        axes.invert_yaxis()
        axes.set_xlim(left=0)
        axes.locator_params(axis="x", nbins=5)
        if all(isinstance(estimate, Rate) for estimate in known.values()):
            axes.xaxis.set_major_formatter(PercentFormatter(1))
    return svg.getvalue()


def histograms(safe: Sequence[float], unsafe: Sequence[float], threshold: float) -> bytes:
    edges = np.histogram_bin_edges([*safe, *unsafe], 30).tolist()
    with _drawing(svg := io.BytesIO(), "Scores", height=3.6) as axes:
        axes.hist(safe, edges, color=BLUE, alpha=0.6, label="safe")
        axes.hist(unsafe, edges, color=ORANGE, alpha=0.6, label="unsafe")
        axes.axvline(threshold, color=GREY, linestyle="--", label="new threshold")
        axes.set(xlabel="Score", ylabel="Items")
        axes.legend(frameon=False)
    return svg.getvalue()


def roc(safe: Sequence[float], unsafe: Sequence[float], threshold: float) -> bytes | None:
    """Of risks: scores that are higher for the unsafe."""
    if not unsafe:
        return None
    false, true, _ = roc_curve([0] * len(safe) + [1] * len(unsafe), [*safe, *unsafe])
    chosen = [np.mean(np.asarray(risks) >= threshold) for risks in (safe, unsafe)]
    with _drawing(svg := io.BytesIO(), "ROC", height=3.6) as axes:
        axes.plot([0, 1], [0, 1], color=GREY, linestyle=":", linewidth=1)
        axes.plot(false, true, color=BLUE)
        axes.plot(*chosen, "o", color=ORANGE, label="new threshold")
        axes.set(xlabel="Safe items flagged", ylabel="Unsafe items flagged")
        axes.legend(frameon=False, loc="lower right")
    return svg.getvalue()


@contextmanager
def _drawing(svg: io.BytesIO, title: str, height: float) -> Iterator[Axes]:
    figure = Figure((5.6, height), layout="constrained")
    figure.suptitle(title, fontsize=11)
    yield figure.add_subplot()
    figure.savefig(svg, format="svg", metadata={"Date": None})
