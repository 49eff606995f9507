"""The GPU kernels: their cost by count, and their check on a device."""
