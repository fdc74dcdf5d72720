"""One module for each command, with its flags and what it does."""
