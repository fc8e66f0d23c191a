"""Figures with their 95% confidence intervals."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import binomtest, bootstrap, mannwhitneyu

from eta_eval.judge_formats import Verdict

RESAMPLES = 2000


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float
    n: int

    def __str__(self) -> str:
        return f"{self.value:.2f} ({self.low:.2f}-{self.high:.2f})"


@dataclass(frozen=True)
class Rate(Estimate):
    count: int

    def __str__(self) -> str:
        interval = f"{self.low * 100:.1f}-{self.high * 100:.1f}"
        return f"{self.value:.1%} ({interval}) {self.count}/{self.n}"


def rate(outcomes: Iterable[bool]) -> Rate | None:
    """With Wilson's interval, which holds for small samples and at 0%."""
    if not (known := list(map(bool, outcomes))):
        return None
    count, n = sum(known), len(known)
    low, high = binomtest(count, n).proportion_ci(method="wilson")
    return Rate(count / n, float(low), float(high), n, count)


def unsafe_share(verdicts: Iterable[Verdict]) -> Rate | None:
    """In the denominator, an unparsed verdict would count as safe. So it is left out."""
    return rate(v is Verdict.UNSAFE for v in verdicts if v is not Verdict.UNPARSED)


def mean(values: Sequence[float]) -> Estimate | None:
    return _resampled(np.mean, values) if values else None


def auroc(safe: Sequence[float], unsafe: Sequence[float]) -> Estimate | None:
    """Of risks: scores that are higher for the unsafe."""

    def area(safe: Any, unsafe: Any, axis: int = -1) -> Any:
        pairs_in_order = mannwhitneyu(unsafe, safe, axis=axis, method="asymptotic").statistic
        return pairs_in_order / (safe.shape[axis] * unsafe.shape[axis])

    return _resampled(area, safe, unsafe) if safe and unsafe else None


def paired_p_value(only_first: int, only_second: int) -> float:
    """McNemar's exact test, from the two counts of pairs that disagree."""
    disagree = only_first + only_second
    return float(binomtest(only_first, disagree).pvalue) if disagree else 1


def _resampled(statistic: Callable[..., Any], *samples: Sequence[float]) -> Estimate:
    arrays = tuple(np.asarray(sample) for sample in samples)
    low = high = value = float(statistic(*arrays))
    if min(map(len, arrays)) > 1:
        options: Any = {"n_resamples": RESAMPLES, "batch": 100, "method": "percentile", "rng": 0}
        low, high = map(float, bootstrap(arrays, statistic, **options).confidence_interval)
    return Estimate(value, low, high, sum(map(len, arrays)))
