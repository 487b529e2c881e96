"""Keeps `make test` short: a case that mostly repeats its neighbours runs with the acceptance tests."""

import pytest


def in_acceptance(*values):
    return pytest.param(*values, marks=pytest.mark.acceptance)


def sampled(values, *always):
    """All the values as cases, of which `make test` runs only the named ones."""
    assert set(always) <= set(values)
    return [value if value in always else in_acceptance(value) for value in values]


LAUNCHERS = ["job", "pytorchjob", "jobset"]


def every_launcher(*always):
    return pytest.mark.parametrize("launcher", sampled(LAUNCHERS, *always))


also_as_a_jobset = pytest.mark.parametrize("launcher", sampled(["auto", "jobset"], "auto"))
