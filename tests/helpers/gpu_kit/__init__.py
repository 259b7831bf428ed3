"""Makes one archive that checks and times CUDA bundles on a machine with a GPU."""
