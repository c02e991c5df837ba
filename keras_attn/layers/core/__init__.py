"""What the public layers are built on: base classes, checks, masks and recording."""
