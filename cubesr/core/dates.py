"""Dates and periods as users write them."""

import datetime as dt
import re
from typing import Any

import numpy as np
import pandas as pd

from cubesr.errors import InputError

Date = str | dt.date | np.datetime64
Period = Date | tuple[Date | None, Date | None]
_ISO = re.compile(r"\d{4}(-\d\d?(-\d\d?([T ].+)?)?)?")

_COMPACT = re.compile(r"^((?:19|20)\d\d)/?([01]\d)/?([0-3]\d)(?=$|[T ])")


def _extent(value: Any) -> tuple[pd.Timestamp, pd.Timestamp]:
    """The first and last instant, in UTC, of a year, month, day or moment."""
    text = str(value.values if hasattr(value, "values") else value).strip()
    text = _COMPACT.sub(r"\1-\2-\3", text)
    try:
        if not _ISO.fullmatch(text):
            raise ValueError("not ISO 8601")
        if len(text) <= len("2023-06-15"):
            period = pd.Period(text)
            return period.start_time, period.end_time.floor("us")
        moment = pd.to_datetime(text, utc=True).tz_localize(None)
    except ValueError as error:
        raise InputError(f"{value!r} is not a date ({error}). Write it year first, as in '2023-06-15'.") from None
    return moment, moment


def parse_date(value: Any) -> np.datetime64:
    """One day or moment, in UTC."""
    first, last = _extent(value)
    if last - first > pd.Timedelta(days=1):
        raise InputError(f"{value!r} is a period, and one day is needed, such as '{first + (last - first) / 2:%F}'.")
    return np.datetime64(first.to_datetime64(), "ns")


def is_period(value: Any) -> bool:
    """Whether it is a year, a month, a range or a slice, and not one day or moment."""
    if isinstance(value, slice | pd.Period) or (isinstance(value, str) and "/" in _COMPACT.sub("", value.strip())):
        return True
    first, last = _extent(value)
    return bool(last - first > pd.Timedelta(days=1))


def utc_offset(value: Any) -> np.timedelta64:
    """How far the zone that a date was given in is ahead of UTC."""
    zoned = re.search(r":.*([+-])(\d\d):?(\d\d)$", str(value))
    return np.timedelta64(int(zoned[1] + "1") * (60 * int(zoned[2]) + int(zoned[3])) if zoned else 0, "m")


def parse_period(period: Any) -> tuple[pd.Timestamp | None, pd.Timestamp | None]:
    """The ends, in UTC, of ``"2023"``, ``"2023-06/2023-08-15"``, ``"2023/.."``, a pair or a slice. Both count."""
    if isinstance(period, pd.Period):
        return period.start_time, period.end_time.floor("us")
    if isinstance(period, slice):
        if period.step is not None:
            raise InputError(f"{period!r} has a step. For a series of periods, pass every='MS' or the like.")
        period = period.start, period.stop
    ends = period.split("/") if isinstance(period, str) else period if isinstance(period, tuple | list) else [period]
    if len(ends) not in (1, 2):
        raise InputError(
            f"{period!r} is no date or period. Write it year first, as '2023-06' or '2023-06-01/2023-08-31'."
        )
    start = None if ends[0] in (None, "", "..") else _extent(ends[0])[0]
    end = None if ends[-1] in (None, "", "..") else _extent(ends[-1])[1]
    if start is not None and end is not None and start > end:
        raise InputError(f"The period {period!r} ends before it starts. Give the earlier date first.")
    return start, end
