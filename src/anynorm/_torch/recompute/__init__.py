"""Making norms' outputs again in backward, instead of keeping them."""
