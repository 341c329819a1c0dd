"""A run for each combination of some options, and one comparison."""
