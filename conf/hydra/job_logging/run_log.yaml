# Appends pomona's messages, and other libraries' warnings, to the run's train.log.
version: 1
handlers:
  file:
    class: logging.FileHandler
    filename: ${hydra.runtime.output_dir}/${hydra.job.name}.log
    encoding: utf-8
    errors: backslashreplace
root:
  level: WARNING
  handlers: [file]
loggers:
  pomona:
    level: INFO
disable_existing_loggers: false
