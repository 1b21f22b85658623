"""Sweep reports, built from run directories alone, and the output of `pomona check`."""
