"""The C library that `anynorm export` writes."""
