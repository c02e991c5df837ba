"""Named corpora: published ones, which download once, and ones that are made offline."""
