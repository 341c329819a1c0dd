"""What plugins implement and what they are given: components, the batch, options and hooks."""
