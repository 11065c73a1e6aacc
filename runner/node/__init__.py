"""What a supervisor starts, in the job's container if it has one."""
