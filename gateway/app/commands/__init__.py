"""What each command does: a file or a folder of its name, beside the parts that several share."""
