"""The whole way from a plan to the queue: of a run, a sweep, an errand and `doctor`."""
