"""The trainer. Only `trainer.api` is public."""
