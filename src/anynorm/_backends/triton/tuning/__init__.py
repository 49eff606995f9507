"""The choice of each kernel's tiles, threads and loops. No code is generated here."""
