"""Losses, the schedule, `KeepBest` and `Reinforce`, for any model."""
