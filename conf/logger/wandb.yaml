# Weights & Biases: one W&B run per run, and a summary per sweep. docs/wandb.md lists what is sent.
_target_: pomona.tracking.client.WandbConfig
project: null  # null is WANDB_PROJECT, or else pomona
entity: null  # the user or team; null is WANDB_ENTITY, or else your default team
pictures: 4  # the number of test images, with their boxes, that each run uploads
