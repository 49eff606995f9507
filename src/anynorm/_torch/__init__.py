"""All that knows PyTorch: its tensors here, and a folder for each feature."""
