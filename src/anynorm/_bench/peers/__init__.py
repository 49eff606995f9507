"""The libraries that anynorm is timed against. Only a peer's own process imports its module."""
