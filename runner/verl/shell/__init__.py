"""Works out the commands that a bash script would run, and runs none."""
