"""From scored trajectories to an optimizer step."""
