"""The login node's commands, and the programs that carry a job on its nodes."""
