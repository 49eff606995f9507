"""The CPU back end: kernels traced into LLVM vector code for the processor at hand."""
