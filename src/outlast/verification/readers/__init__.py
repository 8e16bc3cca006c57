"""Readers for untrusted bytes: files, zip archives, pickles and tensors."""
