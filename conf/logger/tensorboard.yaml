# Lightning's TensorBoardLogger: tensorboard/ in the run's directory. Needs `pip install tensorboard`.
_target_: lightning.pytorch.loggers.TensorBoardLogger
save_dir: ${hydra:runtime.output_dir}
name: tensorboard
version: ""  # a resumed run adds to the same curves
default_hp_metric: false
