"""What `anynorm bench` runs. Importing it loads no peer: each has a process of its own."""
