"""Dictionaries: their format, and how one is built from an analyser or a list of words."""
