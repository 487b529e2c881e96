"""A spec as a flat table, for people and trackers."""

from trainmaster.api.base import Json


def flat_settings(section: Json, depth: int = 3, prefix: str = "") -> Json:
    found: Json = {}
    for key, value in section.items():
        if isinstance(value, dict) and depth > 1:
            found |= flat_settings(value, depth - 1, f"{prefix}{key}.") or ({prefix + key: {}} if not prefix else {})
        else:
            found[prefix + key] = value
    return found
