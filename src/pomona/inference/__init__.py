"""Inference with a finished run: prediction, evaluation on other data, heat maps and export."""
