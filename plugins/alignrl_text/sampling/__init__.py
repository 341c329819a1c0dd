"""Acting: from prompts to episodes."""
