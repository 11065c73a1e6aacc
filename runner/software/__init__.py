"""What the nodes' Python has, and what a job adds to it."""
