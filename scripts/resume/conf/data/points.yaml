_target_: scripts.resume.task.Points
batch_size: 24
micro_batch_size: 8
