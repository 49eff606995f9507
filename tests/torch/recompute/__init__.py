"""Computing a norm's output again in backward."""
