"""Detection matching and AP on NumPy arrays."""
