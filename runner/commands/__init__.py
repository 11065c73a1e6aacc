"""The commands of `python -m runner`, by what they act on."""
