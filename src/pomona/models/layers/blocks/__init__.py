"""Options of `model/block`, and inner blocks of a C2f."""
