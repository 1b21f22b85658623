"""Necks: feature fusion across pyramid levels."""
