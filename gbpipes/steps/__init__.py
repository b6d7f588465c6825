"""What the stages do to a batch, as frozen steps, and the plan that puts a pipe's steps together."""
