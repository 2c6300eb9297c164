"""What happens between steps: validating, logging, saving, reporting and stopping."""
