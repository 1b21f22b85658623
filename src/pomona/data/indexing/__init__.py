"""Reads a directory: measures the images, pairs them with labels, and finds related images."""
