"""The formula in stock operators, for tensors that no kernel may read."""
