"""Losses, schedules, callbacks, REINFORCE, checkpoints, devices and workers."""
