"""Weights & Biases as a view of the run and sweep directories. Only `WandbSession` imports wandb."""
