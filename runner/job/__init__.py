"""From job and site files to the plan of a run."""
