"""Drawing the views: as a page, and as a plot."""
