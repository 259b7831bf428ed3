"""Helpers that several parts of the compiler share."""
