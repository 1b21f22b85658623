_target_: slim_modules.Backbone
