"""Advantages, losses and corrections, as pure functions on flat tokens."""
