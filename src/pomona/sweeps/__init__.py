"""From overrides and sweep files to arms and runs."""
