"""One run on Lightning, from its config to its result. `task.run_training` is the entry point."""
