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


def format_seconds(seconds: float) -> str:
    return format_hours(seconds / SECONDS_PER_HOUR)


def format_dollars(amount: float) -> str:
    """Cents, or four places for the prices and bills that cents would blur."""
    if amount >= 1:
        return f"${amount:,.2f}"
    return "$" + f"{amount:.4f}".removesuffix("0").removesuffix("0")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")
