"""Advantage estimators, one in each file."""
