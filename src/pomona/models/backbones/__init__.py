"""Backbones: images to a feature pyramid."""
