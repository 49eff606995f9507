"""The back ends, which run plans, and the executor, which runs jobs on them."""
