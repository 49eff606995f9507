"""Reading users' arrays, and allocating results."""
