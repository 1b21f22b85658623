"""Nested dictionaries, such as a config."""

from typing import Any


def flatten_mapping(node: Any, prefix: str = "") -> dict[str, Any]:
    """Return the leaves of the nested dictionary `node` by dotted key path; an empty dictionary is a leaf."""
    leaves: dict[str, Any] = {}
    for key, value in node.items():
        is_leaf = not (isinstance(value, dict) and value)
        leaves |= {f"{prefix}{key}": value} if is_leaf else flatten_mapping(value, f"{prefix}{key}.")
    return leaves
