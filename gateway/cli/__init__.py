"""The flags and exit statuses of the commands. What each one does is in `gateway.app.commands`."""
