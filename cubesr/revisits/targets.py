"""What a result is to show: days, or periods."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cubesr.core.times import Date, is_period, parse_date, parse_period, utc_offset
from cubesr.errors import InputError

TargetLike: TypeAlias = Date | int | slice | pd.Period
Times = NDArray[np.datetime64]
MAX_DAYS, MAX_TARGETS = 90, 10_000
_DAY = np.timedelta64(1, "D")


@dataclass(frozen=True)
class Target:
    time: np.datetime64  # the result's coordinate
    period: tuple[np.datetime64, np.datetime64] | None = None  # its first and last day, if it is not one day
    preferred: int | None = None  # the time step that is clearest over the whole cube

    @property
    def ends(self) -> tuple[np.datetime64, np.datetime64]:
        return self.period or (self.time.astype("M8[D]"),) * 2

    @property
    def middle(self) -> np.datetime64:
        first, last = self.ends
        return first + (last - first) // 2

    def __str__(self) -> str:
        """As ``target=`` takes it."""
        return "/".join(map(str, self.period)) if self.period else str(np.datetime_as_string(self.time, "auto"))

    def days_outside(self, times: Times) -> NDArray[np.float64]:
        """How far each time lies before the first day or after the last; 0 between them."""
        first, last = self.ends
        return np.maximum(days_from(times, last), -days_from(times, first)).clip(0)


def days_from(times: Times, origin: np.datetime64) -> NDArray[np.float64]:
    return (times.astype("M8[D]") - origin.astype("M8[D]")).astype(np.float64)


def list_targets(target: TargetLike | Iterable[TargetLike] | None) -> tuple[list[TargetLike] | None, bool]:
    """``target`` as a list, and whether it was one."""
    given: Any = target
    if not (isinstance(given, list | tuple | range) or np.ndim(given)):
        return None if given is None else [given], False
    if not 0 < len(given) <= MAX_TARGETS:
        raise InputError(f"The list of targets is {'too long' if len(given) else 'empty'}. Give 1 to {MAX_TARGETS}.")
    return list(given), True


def parse_target(target: TargetLike, times: Times) -> Target:
    """``times`` are the cube's. They close the open end of a period."""
    if is_period(target):
        start, end = parse_period(target)
        first = np.datetime64(times.min() if start is None else start, "D")
        last = np.datetime64(times.max() if end is None else end, "D")
        first, last = (min(first, last), last) if start is None else (first, max(first, last))
        return Target(first.astype("M8[ns]"), (first, last))
    # A day in another zone straddles two of UTC, and its image may be in either.
    date, zone = parse_date(target), utc_offset(target)
    on_local_day = times[(times + zone).astype("M8[D]") == (date + zone).astype("M8[D]")]
    return Target(on_local_day[0] if len(on_local_day) and days_from(times, date).all() else date)


def split_periods(every: str, spans: Sequence[Target] | None, times: Times) -> list[Target]:
    """The bins that ``resample(every)`` makes of each span, with its labels. By default, of the whole cube."""
    try:
        offset = pd.tseries.frequencies.to_offset(every)
        if pd.Timestamp(0) + 2 * offset < pd.Timestamp(0) + pd.Timedelta(days=2):
            raise ValueError("shorter than a day")
    except (ValueError, TypeError):
        raise InputError(
            f"every={every!r} is not a pandas frequency of a day or more. Use 'MS' for months, 'QS' for quarters, "
            "'YS' for years, 'W' for weeks, or such as '10D'."
        ) from None
    if spans and not all(span.period for span in spans):
        raise InputError("every= divides a period, and the target is one day. Give one such as target='2023'.")
    labels_ends = pd.Grouper(freq=offset).label == "right"
    targets: list[Target] = []
    for first, last in [span.ends for span in spans] if spans else [(times.min(), times.max())]:
        days = pd.date_range(first, last, normalize=True)
        labels = pd.Series(0, days).resample(offset).size().index
        if len(targets) + len(labels) > MAX_TARGETS:
            raise InputError(f"every={every!r} makes more periods than the limit of {MAX_TARGETS}.")
        for label in labels:
            ends = (label - offset + _DAY, label) if labels_ends else (label, label + offset - _DAY)
            start, end = np.array(ends, "M8[D]")
            period = (max(start, first), min(end, last)) if spans else (start, end)
            targets.append(Target(np.datetime64(label, "ns"), period))
    return targets


def check_max_days(max_days: float | None) -> float:
    if max_days is None:
        return np.inf
    if isinstance(max_days, bool) or not isinstance(max_days, Real) or not max_days >= 0:
        raise InputError(f"max_days={max_days!r} must be a number of days, 0 or more, or None for no limit.")
    return float(max_days)


def check_in_reach(target: Target, times: Times, max_days: float) -> None:
    """Refuse a target that lies far before or after all of the cube."""
    first, last = (np.datetime64(time, "D") for time in (times.min(), times.max()))
    beyond, limit = max((target.ends[0] - last) / _DAY, (first - target.ends[1]) / _DAY), max(max_days, MAX_DAYS)
    if beyond > limit:
        raise InputError(
            f"The target {target} is more than {limit:g} days outside the cube's period, {first} to {last}. "
            "Choose a target in that period, or load a cube with dates around the target."
        )


def check_any_date(targets: Sequence[Target], times: Times, max_days: float) -> None:
    """Refuse targets of which none could show anything."""
    if (gap := min((target.days_outside(times).min() for target in targets), default=0)) > max_days:
        raise InputError(
            f"The result would have no valid pixel: the cube's nearest date is {gap:g} days from the target "
            f"{targets[0]}, and max_days={max_days:g}. Load more dates, raise max_days, or choose another target."
        )
