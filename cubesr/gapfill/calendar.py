"""Which day stands for each year, and which high-resolution images serve it."""

from collections.abc import Sequence
from itertools import chain, zip_longest
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cubesr.core.times import parse_date
from cubesr.errors import InputError

MAX_YEARS = 100
_SPARE_YEARS = 3
_SEASON = np.timedelta64(45, "D")  # a finer sensor is preferred unless its nearest date is further off than this


class CoarseDates(NamedTuple):
    """Some of the cube's time steps, and the target date among them."""

    steps: list[int]
    day: np.datetime64


class YearPlan(NamedTuple):
    day: np.datetime64
    # The archive's dates, each as its step and its year, in the order of their use.
    own_dates: list[tuple[int, int]]
    other_dates: list[tuple[int, int]]
    has_coarse: bool
    # The year's own, then the nearest years', which give observed pixels a radiometry where its own have no data.
    coarse: list[CoarseDates]
    gap: np.timedelta64  # from the day that is wanted to the nearest coarse date that can serve it


def choose_years(coarse: pd.DatetimeIndex, fine: pd.DatetimeIndex, years: Sequence[int] | int | None) -> list[int]:
    """By default the span of the coarse dates, and the archive's years beyond it. One image gives one year."""
    if years is None:
        years = sorted({*range(coarse.year.min(), coarse.year.max() + 1), *(fine.year if len(coarse) > 1 else ())})
    listed: Any = years if isinstance(years, range) else np.atleast_1d(years)
    if not 0 < len(listed) <= MAX_YEARS or not all(isinstance(y, Integral) and 1900 <= int(y) <= 2200 for y in listed):
        raise InputError(f"The years are {listed}. Give 1 to {MAX_YEARS} whole years, such as years=[2019, 2021].")
    return sorted({int(year) for year in listed})


def plan_years(
    coarse: pd.DatetimeIndex, with_data: set[int], fine: pd.DatetimeIndex, years: Sequence[int], day: str | None
) -> list[YearPlan]:
    """``with_data`` is the years of ``coarse`` that are not known to be empty."""
    season = _find_usual_day(fine) if day is None else _parse_month_day(day)
    return [_plan_year(year, season, coarse, with_data, fine) for year in years]


def rank_cubes(plans: Sequence[YearPlan]) -> list[int]:
    """Which cubes serve a year, best first, by the plan of each. The cubes are in order, from the finest."""
    seen = [number for number, plan in enumerate(plans) if plan.has_coarse]
    if not seen:  # the nearest in time gives observed pixels their radiometry
        return [min(range(len(plans)), key=lambda number: plans[number].gap)]
    return sorted(seen, key=lambda number: max(plans[number].gap, _SEASON))


def _parse_month_day(day: str) -> pd.Timestamp:
    try:
        return pd.Timestamp(parse_date(f"2001-{day}"))
    except InputError:
        raise InputError(f"day={day!r} must be a month and a day of every year, such as '07-15'.") from None


def _find_usual_day(fine: pd.DatetimeIndex) -> pd.Timestamp:
    """The archive's day of the year that is nearest to all its others."""
    days = np.minimum(fine.day_of_year.values - (fine.is_leap_year & (fine.month > 2)), 365)
    apart = np.abs(days - days[:, None])
    return pd.Timestamp("2000-12-31") + pd.Timedelta(days=days[np.minimum(apart, 365 - apart).sum(1).argmin()])


def _plan_year(
    year: int, season: pd.Timestamp, coarse: pd.DatetimeIndex, with_data: set[int], fine: pd.DatetimeIndex
) -> YearPlan:
    day, fine_years, coarse_years = season.replace(year=year), fine.year.values, coarse.year.values

    def sort_nearest(chosen: np.ndarray) -> list[tuple[int, int]]:
        steps = np.flatnonzero(chosen)[np.abs(fine.values[chosen] - day.to_datetime64()).argsort(kind="stable")]
        return list(zip(steps.tolist(), fine_years[steps].tolist(), strict=True))

    if own := sort_nearest(fine_years == year):
        day = fine[own[0][0]].normalize()
    # What was built since the archive's last year shows only in its next, so the two sides take turns.
    sides = [side for side in (sort_nearest(fine_years < year), sort_nearest(fine_years > year)) if side]
    sides.sort(key=lambda side: abs(fine[side[0][0]] - day))
    others = [date for date in chain(*zip_longest(*sides)) if date]

    def select_coarse(other: int, *more: int) -> CoarseDates:
        days = coarse.values[coarse_years == other].astype("M8[D]")
        nearest = min(max((day + pd.DateOffset(years=other - year)).to_datetime64(), days.min()), days.max())
        return CoarseDates(np.flatnonzero(np.isin(coarse_years, [other, *more])).tolist(), nearest.astype("M8[ns]"))

    near = sorted(with_data, key=lambda other: (abs(other - year), other))
    images = [select_coarse(near[0])] if own or near[0] == year else []
    if own and len(near) > 1:
        images.append(select_coarse(*near[1 : 1 + _SPARE_YEARS], near[0]))
    shown = images[0].day if images and not own else day.to_datetime64()
    gap = np.abs(coarse.values[coarse_years == near[0]] - day.to_datetime64()).min()
    return YearPlan(shown, own, others, near[0] == year, images, gap)
