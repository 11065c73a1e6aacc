"""Saving a run and finding it again."""
