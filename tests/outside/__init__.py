"""Other projects' test cases."""
