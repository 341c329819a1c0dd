"""From recipes, files and overrides to validated components."""
