"""`trainer=fsdp`, on torch's `fully_shard`. Only a run that uses it imports this, which takes a second."""
