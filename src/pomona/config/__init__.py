"""The config schema, its composition by Hydra, and the instantiation of objects from it."""
