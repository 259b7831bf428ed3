"""The loader. It needs only numpy and cffi, and each model's wheel carries a copy.

This file imports nothing: an unchanged build reads `manifest`, and must not wait for numpy.
"""
