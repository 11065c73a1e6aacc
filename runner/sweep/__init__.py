"""From a job's `sweep` section to a plan for each point."""
