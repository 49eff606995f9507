"""Finding out, by running it, which formula another library's class computes."""
