"""What only the text models train with: checkpoints, workers, thresholds and metrics."""
