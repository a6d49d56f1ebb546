"""Quantities as people read them."""

SECONDS_PER_HOUR, HOURS_PER_DAY, HOURS_PER_MONTH = 3600, 24, 730


def _scaled(amount: float, base: int, units: tuple[str, ...]) -> str:
    power = 0
    while amount >= 999.5 and power < len(units) - 1:
        amount /= base
        power += 1
    return f"{amount:.3g} {units[power]}"


def format_bytes(count: float) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


def format_flops(count: float) -> str:
    return _scaled(count, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP", "EFLOP"))


def format_shape(shape: tuple[int, ...]) -> str:
    return " x ".join(f"{length:,}" for length in shape) or "scalar"


def format_hours(hours: float) -> str:
    if hours >= 1:
        return f"{hours:,.1f} h"
    return f"{hours * 60:.0f} min" if hours >= 1 / 30 else f"{hours * SECONDS_PER_HOUR:.0f} s"


def format_duration(seconds: float) -> str:
    """For a measured time, which may be a moment, or close to another that stands beside it.

    >>> [format_duration(seconds) for seconds in (0, 0.004, 0.123, 12.34, 150, 4000)]
    ['0 s', '<0.01 s', '0.12 s', '12.3 s', '2.5 min', '1.11 h']
    """
    if seconds < 0.005:
        return "<0.01 s" if seconds > 0 else "0 s"
    if seconds < 100:
        return f"{seconds:.{2 if seconds < 10 else 1}f} s"
    if seconds < SECONDS_PER_HOUR:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / SECONDS_PER_HOUR:,.2f} h"


def format_seconds(seconds: float) -> str:
    return format_hours(seconds / SECONDS_PER_HOUR)


def dollar_places(total: float) -> int:
    """The decimal places for a bill and for all that is compared with it."""
    return 2 if total >= 1 else 3 if total >= 0.1 else 4


def format_dollars(amount: float, total: float | None = None) -> str:
    """Cents, or four places for the prices and bills that cents would blur.

    Amounts that stand together name one `total`, and then all have the same decimal places.

    >>> [format_dollars(amount, total=5.09) for amount in (5.09, 0.3127, 0.0004, 0)]
    ['$5.09', '$0.31', '<$0.01', '$0.00']
    """
    if total is not None:
        places = dollar_places(total)
        if amount > 0 and not round(amount, places):
            return f"<${10**-places:.{places}f}"
        return f"${amount:,.{places}f}"
    if amount >= 1:
        return f"${amount:,.2f}"
    return "$" + f"{amount:.4f}".removesuffix("0").removesuffix("0")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")
