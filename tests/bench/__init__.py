"""`anynorm bench`, and the scripts that read its results."""
