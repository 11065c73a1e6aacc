"""Runs that exist: finding, watching and ending them, and starting from them."""
