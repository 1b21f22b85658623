"""Pretrained weights: reading their files, and loading them by module name."""
