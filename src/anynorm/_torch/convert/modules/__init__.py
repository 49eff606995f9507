"""The converted classes, and the way from a module's call to a norm function."""
