"""The project's own measurements. Run each from the repository's root, with `python -m`."""
