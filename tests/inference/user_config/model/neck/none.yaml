_target_: slim_modules.Neck
