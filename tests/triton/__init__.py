"""The Triton back end's own tests. None of them needs a GPU."""
