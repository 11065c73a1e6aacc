"""The settings of property tests, which draw the same examples on every run."""

from hypothesis import settings

SEEDED = settings(max_examples=80, derandomize=True, deadline=None, database=None)
