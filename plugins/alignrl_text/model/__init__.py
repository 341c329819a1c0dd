"""Loading, adapting, running and exporting transformers models."""
