"""Options of `model/attention`, built as `(channels)` or `(channels, stride)`."""
