"""Converts a verl recipe into a job and a config."""
