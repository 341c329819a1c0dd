"""Measuring a trained model, and checking components against exact answers."""
