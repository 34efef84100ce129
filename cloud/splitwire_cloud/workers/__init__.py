"""Where frames are decoded and run: in child processes, so that a crash or a hang spares the server."""
