"""The Triton back end. Its entry is `launch`, which can be imported without Triton."""
