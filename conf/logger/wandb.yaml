defaults: [jsonl]

wandb:  # WANDB_ENTITY, WANDB_MODE=offline and the like work as usual
  project: koja
