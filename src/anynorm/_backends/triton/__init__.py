"""The Triton back end. `launch` is its entry; only `device` imports Triton."""
