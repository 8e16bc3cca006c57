"""The checks that all formats share, and the record of one checkpoint's findings."""
