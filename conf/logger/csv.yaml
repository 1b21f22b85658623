# Lightning's CSVLogger: csv/version_N/metrics.csv in the run's directory. Each resume starts a new version.
_target_: lightning.pytorch.loggers.CSVLogger
save_dir: ${hydra:runtime.output_dir}
name: csv
