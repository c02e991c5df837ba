"""What the example scripts share: flags, a run's folder, and reports."""
