"""Compares runs, and shows what they sampled."""
