"""Writing a long job's samples as they finish, and resuming it."""
