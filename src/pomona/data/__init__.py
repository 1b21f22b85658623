"""Datasets: reading, splitting, caching and augmentation."""
