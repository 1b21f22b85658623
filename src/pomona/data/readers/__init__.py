"""One module per label format, listed in `discovery.LABEL_FORMATS`. Readers never open images."""
