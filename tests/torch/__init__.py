"""Everything that knows PyTorch, with a folder for each feature."""
