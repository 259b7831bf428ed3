"""`make kernel-diff BASE=commit`: which generated kernels differ between a commit and this tree."""
