"""Detectors and their modules."""
