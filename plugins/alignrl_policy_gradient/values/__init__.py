"""Fitting the run's value."""
