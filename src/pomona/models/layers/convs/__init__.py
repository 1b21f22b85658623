"""Options of `model/conv`, built as `(in_channels, out_channels, kernel, stride)`."""
