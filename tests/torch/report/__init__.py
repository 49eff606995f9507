"""`report` and `verify`."""
