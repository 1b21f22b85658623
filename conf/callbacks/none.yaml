# Only the built-in callbacks. An option of this group holds `NAME: {_target_: ...}` entries.
