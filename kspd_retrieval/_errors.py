"""The one exception that users see, and the wording that its common causes share."""

import difflib
from collections.abc import Collection


class KSPDError(Exception):
    """An error that the user can fix. Its message names the cause and the remedy.

    Example:
        >>> try:
        ...     kr.Index.open("indexes/missing")
        ... except kr.KSPDError as error:
        ...     message = str(error)
    """


class RequestError(KSPDError):
    """An index's refusal of what was asked. Its message names no file, so a server may pass it on."""


def unknown(kind: str, name: object, valid: Collection[str]) -> KSPDError:
    """The error for a name outside `valid`, with the likeliest intended one."""
    message = f"Unknown {kind} {name!r}."
    by_lowercase = {choice.lower(): choice for choice in valid}
    if close := difflib.get_close_matches(str(name).lower(), by_lowercase, n=1):
        message += f" Did you mean {by_lowercase[close[0]]!r}?"
    if 0 < len(valid) <= 50:
        message += f" Choose from: {', '.join(sorted(valid))}."
    return KSPDError(message)


def require_choice(kind: str, name: object, valid: Collection[str]) -> None:
    if name not in list(valid):
        raise unknown(kind, name, valid)


def require_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < minimum:
        raise KSPDError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def require_between(name: str, value: object, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise KSPDError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")


def require_format(what: str, found: object, supported: int) -> None:
    """Refuse a stored format that this release cannot read."""
    if not isinstance(found, int) or found < 1:
        raise KSPDError(f"{what} has no valid format version: it is damaged, or kspd did not write it.")
    if found > supported:
        raise KSPDError(
            f"{what} has format version {found}, and this release reads up to {supported}. "
            "Upgrade kspd-retrieval to open it."
        )


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has its own exception for this. The CPU and MPS raise a plain RuntimeError."""
    text = str(error) if isinstance(error, RuntimeError) else ""
    phrases = (
        "out of memory",
        "can't allocate memory",
        "not enough memory",
        "ALLOC_FAILED",
        "ALLOCATION_FAILED",
    )
    return isinstance(error, MemoryError) or any(phrase in text for phrase in phrases)
