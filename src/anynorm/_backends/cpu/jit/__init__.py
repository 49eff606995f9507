"""Tracing Python into LLVM code, and compiling it. Nothing here knows what a norm is."""
