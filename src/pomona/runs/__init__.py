"""The stored files of runs and sweeps, and the fingerprints that identify them."""
