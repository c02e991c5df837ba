"""Named corpora: published ones, and ones that are made offline."""
