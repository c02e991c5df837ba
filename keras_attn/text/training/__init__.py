"""What only the text models train with: checkpoints, workers and replicas."""
