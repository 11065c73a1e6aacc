"""What can be known about a job before it waits in the queue."""
