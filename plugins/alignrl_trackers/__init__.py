"""Sending runs to experiment trackers: Weights & Biases and MLflow."""

lazy from .records import Record as Record
lazy from .tracker import Tracker as Tracker
