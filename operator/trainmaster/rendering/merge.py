"""Merges a user's partial pod into ours."""

from typing import Any

_KEYS = {"containers": "name", "initContainers": "name", "volumes": "name", "env": "name", "volumeMounts": "mountPath"}
_REPLACED = ("command", "args", "drop")


def merge(ours: Any, theirs: Any, field: str = "") -> Any:
    """Maps merge, list entries with the same name are one entry, other lists add up, and their scalars win."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours | {key: merge(ours.get(key), value, key) for key, value in theirs.items()}
    if isinstance(ours, dict | list) and type(theirs) is not type(ours):
        raise TypeError(f"{field} must be a {'list' if isinstance(ours, list) else 'map'}")
    if not (isinstance(ours, list) and isinstance(theirs, list)) or field in _REPLACED:
        return theirs
    if field not in _KEYS:
        return ours + [entry for entry in theirs if entry not in ours]
    entries = {entry[_KEYS[field]]: entry for entry in ours}
    for entry in theirs:
        name = entry[_KEYS[field]]
        # A volume or a variable has one source, so it is replaced whole.
        entries[name] = merge(entries.get(name), entry) if field == "containers" else entry
    return list(entries.values())
