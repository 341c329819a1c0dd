"""Driving an algorithm through its iterations."""
