"""What became of a model's norms, and whether the model still gives the stock results."""
