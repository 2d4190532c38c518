"""Adapts a timm model's `group_matcher` to the names that its parameters have in a `PooledNet`."""

from typing import Any

BACKBONE_PREFIX = "backbone.net."
_LAST_GROUP = (99999,)  # timm's `group_parameters` merges this group into the one before it.


def _prefixed_pattern(pattern: str) -> str:
    """Make a regular expression for parameter names match after the backbone's prefix."""
    # A `^` could never match after the prefix, so it is removed from each alternative.
    unanchored = pattern.replace("|^", "|").replace("(?:^", "(?:").removeprefix("^")
    return rf"^backbone\.net\.(?:{unanchored})"


def prefixed_matcher(matcher: Any) -> Any:
    """Return a matcher that forms the same groups, for names that start with `BACKBONE_PREFIX`.

    Args:
        matcher: Either a function from a parameter's name to its group, or a dictionary. Each
            value of the dictionary is a regular expression, or a list of (expression, order).
    """
    if callable(matcher):

        def group_of(name: str) -> Any:
            if name.startswith(BACKBONE_PREFIX):
                return matcher(name.removeprefix(BACKBONE_PREFIX))
            return _LAST_GROUP

        return group_of

    groups: dict[str, Any] = {}
    for group, patterns in matcher.items():
        if isinstance(patterns, str):
            groups[group] = _prefixed_pattern(patterns)
        elif patterns is not None:
            groups[group] = [(_prefixed_pattern(pattern), order) for pattern, order in patterns]
    return groups
