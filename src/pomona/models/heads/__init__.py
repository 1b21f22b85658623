"""Heads: feature maps to boxes and class scores."""
