# No logger: metrics are only written to the run's directory.
