"""The package as a whole: its installation, imports, help, types and manual."""
