"""Takes a frame along the route that was asked for, or along the best one for the link as it is now."""
